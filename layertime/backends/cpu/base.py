"""The base class of the CPU's kernels, their scratch, and the views and sums that they share."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from layertime.backends.cpu.threads import ThreadPool, Worker
from layertime.backends.kernel import Buffer, Kernel, LayerT
from layertime.graph.plan import Edge, Layout, Step
from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Layer, Shape, Tensors
from layertime.layers.work import Wanted
from layertime.support.units import round_up

# Elements in a piece of elementwise work: enough to dwarf Python's overhead, few enough for cache.
PIECE = 2**18
# Below this, waking another thread costs more than it saves.
LEAST_SHARED = 2**17
LEAST_SHARED_MACS = 6 * 2**20
LONGEST_SHORT_RUN = 512  # bytes
SHORTEST_ZEROS, LONGEST_ZEROS = 256, 2**14
ROW_MULTIPLE = 16  # elements, so that no two workers' scratch shares a cache line

Views = TypeVar("Views")
Copy = tuple[Array, Array]  # a target and its source


class Threaded(Protocol):
    thread_pool: ThreadPool
    dtype: np.dtype[Any]
    seeds: np.random.SeedSequence


class Spare:
    """Scratch of which each worker borrows the start of its own row, in any shape."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self._lent: dict[tuple[int, Shape], Array] = {}  # to make a view again costs two calls

    def take(self, worker: Worker, *shape: int) -> Array:
        try:
            return self._lent[worker.index, shape]
        except KeyError:
            lent = self.buffer.array[worker.index, : math.prod(shape)].reshape(shape)
            return self._lent.setdefault((worker.index, shape), lent)

    def like(self, worker: Worker, piece: Array) -> Array:
        return self.take(worker, *piece.shape)


def remembered(method: Callable[..., Views]) -> Callable[..., Views]:
    """For a `method(self, worker, piece, *arrays)` that only makes views, of those and of scratch.

    Making a view holds the interpreter's lock. So these serve again for each piece of the same
    form, for as long as the arrays are the very same objects, as those from `Spare.take` are.
    `self` keeps them in its `known_views`, and the arrays too, so none may be a temporary.
    """

    def recall(owner: Any, worker: Worker, piece: Any, *arrays: Array) -> Views:
        key = (method, worker.index, piece.form)
        found = owner.known_views.get(key)
        if found is None or (arrays and not all(map(operator.is_, found[0], arrays))):
            found = owner.known_views[key] = arrays, method(owner, worker, piece, *arrays)
        views: Views = found[1]
        return views

    return recall


class Temporaries(NamedTuple):
    """Spare arrays of one piece's shape, for a formula."""

    a: Array
    b: Array
    c: Array
    mask: Array  # of booleans


class Spares:
    """Lends each worker its `Temporaries`."""

    def __init__(self, borrow: Callable[[Any], Spare]) -> None:
        """`borrow(dtype)` gives each worker room for a piece. None is the kernel's own type."""
        self._spares = [borrow(dtype) for dtype in (None, None, None, bool)]
        self._lent: dict[tuple[int, Shape], Temporaries] = {}

    def like(self, worker: Worker, piece: Array) -> Temporaries:
        if (key := (worker.index, piece.shape)) not in self._lent:
            self._lent[key] = Temporaries(*[spare.like(worker, piece) for spare in self._spares])
        return self._lent[key]


class CpuKernel(Kernel[Threaded, LayerT]):
    @property
    def thread_pool(self) -> ThreadPool:
        return self.device.thread_pool

    def per_worker(self, elements: int, dtype: Any = None, pieces: int = 2**62) -> Spare:
        """Scratch with one row for each worker that can take part."""
        workers = min(self.thread_pool.size, pieces)
        return Spare(self.scratch(workers, round_up(elements, ROW_MULTIPLE), dtype=dtype))

    def multiply(self, a: Array, b: Array, out: Array, stage: str = "") -> None:
        """out = a @ b, with the longer side of `out` shared among the threads."""
        rows, columns = out.shape[-2:]
        operation: Any
        if a.shape[-1] == 1:  # BLAS is slow at outer products
            operation, by_rows = np.multiply, out.strides[-2] > out.strides[-1]
        else:
            operation, by_rows = np.matmul, rows > columns
        length = rows if by_rows else columns

        def task(worker: Worker, part: slice) -> None:
            if by_rows:
                operation(a[..., part, :], b, out=out[..., part, :])
            else:
                operation(a, b[..., part], out=out[..., part])
            if stage:
                worker.lap(stage)

        # A thin product is limited by memory: reading an element costs about 16 multiply-adds.
        work = max(out.size * a.shape[-1], 16 * max(a.size, b.size, out.size))
        self.thread_pool.run(
            task, self.thread_pool.split(length, 2048, length * LEAST_SHARED_MACS // work)
        )


def nhwc(images: Array) -> Array:
    """Images with their axes in the order in which they are stored. None stays None."""
    return None if images is None else rearranged(images, "n c h w -> n h w c")


def lies_channels_last(edge: Edge) -> bool:
    return edge.layout is not Layout.ROW_MAJOR or (
        len(edge.shape) >= 2 and math.prod(edge.shape[2:]) == 1
    )


def flat(blob: Array) -> Array:
    """A view of its values in the order in which they are stored."""
    return blob.ravel("K")


def strided(memory: Array, shape: Shape, steps: Shape) -> Array:
    """A view of contiguous memory that takes steps of so many values, and may overlap itself."""
    return np.ndarray(shape, memory.dtype, memory, strides=[n * memory.itemsize for n in steps])


def repeated(values: Array, times: int) -> Array:
    """`np.tile` along the last axis, without its overhead."""
    return values[..., None, :].repeat(times, axis=-2).reshape(*values.shape[:-1], -1)


def positive(x: Array, out: Array) -> Array:
    """`maximum` beats `clip` against a long row of zeros, but is slow against a single zero."""
    rows, target = x, out
    if x.ndim == 1 and x.flags.c_contiguous and out.flags.c_contiguous:
        width = math.gcd(len(x), LONGEST_ZEROS)
        rows, target = x.reshape(-1, width), out.reshape(-1, width)
    if not (rows.ndim and SHORTEST_ZEROS <= rows.shape[-1] <= LONGEST_ZEROS):
        return x.clip(0, math.inf, out=out)
    np.maximum(rows, _zeros(rows.shape[-1], x.dtype), out=target)
    return out


@lru_cache(maxsize=64)
def _zeros(length: int, dtype: Any) -> Array:
    return np.zeros(length, dtype)


def copy_runs(target: Array, source: Array) -> None:
    """target[...] = source, for views that hold many short runs of adjacent values."""
    target, source = as_runs(target, source)
    target[...] = source


def as_runs(target: Array, source: Array) -> Copy:
    """NumPy pays about 10 ns to start each run, and half of that if a run is one large element."""
    if short := _short_runs(target.shape, target.strides, source.strides, target.itemsize):
        shape, element = short
        return target.reshape(shape).view(element), source.reshape(shape).view(element)
    return target, source


@lru_cache(maxsize=4096)
def _short_runs(
    shape: Shape, target_strides: Shape, source_strides: Shape, itemsize: int
) -> tuple[Shape, np.dtype[Any]] | None:
    """The shape with the axes of a run joined, and a type as large as a run."""
    axes, run = len(shape), itemsize
    while axes and (
        shape[axes - 1] == 1 or target_strides[axes - 1] == source_strides[axes - 1] == run
    ):
        axes -= 1
        run *= shape[axes]
    if not itemsize < run <= LONGEST_SHORT_RUN:
        return None
    return (*shape[:axes], run // itemsize), np.dtype((np.void, run))


class PartialSums:
    """A sum to which all workers add, each in a total of its own, so that none has to wait.

    Who takes which piece varies, and so do the last bits. So it serves gradients, never outputs.
    """

    def __init__(self, kernel: CpuKernel[Any], elements: int, pieces: int) -> None:
        self.thread_pool = kernel.thread_pool
        self._totals = kernel.per_worker(elements, pieces=pieces)
        self._terms = kernel.per_worker(elements, pieces=pieces)
        self._elements = elements
        self._started: set[int] = set()

    def start(self) -> None:
        self._started = set()

    def term(self, worker: Worker) -> Array:
        """Flat space for a worker's next term. Fill it, then call `add`."""
        spare = self._terms if worker.index in self._started else self._totals
        return spare.take(worker, self._elements)

    def add(self, worker: Worker) -> None:
        if worker.index in self._started:
            total = self._totals.take(worker, self._elements)
            total += self._terms.take(worker, self._elements)
        self._started.add(worker.index)

    def finish(self, out: Array = None, stage: str = "") -> Array:
        """The flat sum of every term."""
        out = np.empty(self._elements, self._totals.buffer.dtype) if out is None else out
        totals = [
            self._totals.take(Worker(index), self._elements) for index in sorted(self._started)
        ]

        def task(worker: Worker, part: slice) -> None:
            reduce_into([total[part] for total in totals], out[part])
            if stage:
                worker.lap(stage)

        self.thread_pool.run(task, self.thread_pool.split(self._elements, PIECE, 2 * LEAST_SHARED))
        return out


def reduce_into(terms: list[Array], out: Array, combine: Any = np.add) -> None:
    """Reduce equal-shaped arrays into `out`, with no temporaries."""
    if len(terms) == 1:
        np.copyto(out, terms[0])
        return
    combine(terms[0], terms[1], out=out)
    for term in terms[2:]:
        combine(out, term, out=out)


def inner_step(step: Step, layer: Layer, wanted: Wanted) -> Step:
    """A step for a 2-D layer that does some of this step's work."""
    bottoms, tops = (
        [Edge(step.name, shape, layout=Layout.IMAGES) for shape in shapes]
        for shapes in (layer.bottoms, layer.tops)
    )
    return replace(step, layer=layer, bottoms=bottoms, tops=tops, wanted=wanted)


def inner_tensors(t: Tensors, x: Array, y: Array, dx: Array, dy: Array) -> Tensors:
    return Tensors(t.xp, t.uniform, [x], t.params, [y], [dy], [dx], t.param_diffs)


def as_images(values: Array, shape: Shape) -> Array:
    """Channels-last values seen as images of another shape. None stays None."""
    if values is None:
        return None
    n, c, h, w = shape
    return rearranged(values.ravel("K").reshape(n, h, w, c), "n h w c -> n c h w")
