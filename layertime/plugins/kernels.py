"""The kernels and the layer that call plug-ins, on either device, and time their stages.

A plug-in gets copies of its inputs in Caffe's order, and returns new arrays. Making those copies
and storing the results is our work and not its own, so that time is billed to nobody.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from layertime.backends.device import UNBILLED, Device
from layertime.backends.kernel import AnyKernel, Kernel, LayerT, Stages, UnsupportedError
from layertime.errors import InputError
from layertime.graph.plan import Step
from layertime.layers.base import MANY, Array, Arrays, Layer, Shape, Tensors, count_values
from layertime.layers.convolution import Convolution, Deconvolution
from layertime.layers.window import ConvShape
from layertime.layers.work import WHOLE, Work
from layertime.options.engines import DEFAULT_ENGINE
from layertime.plugins.calling import Results, UserFunction

REST = "other"  # the time outside every stage, of a function that has some
_RESERVED = (WHOLE, UNBILLED, "wait")


class _Timed:
    def __init__(self, lap: Callable[[str], None]) -> None:
        self.lap, self.open, self.has_stages = lap, [REST], False


_current: ContextVar[_Timed | None] = ContextVar("stages", default=None)


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Shows the time spent inside as a stage of the layer. Outside a plug-in it does nothing."""
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise InputError(f"A stage's name must be one line of text, not {name!r}.")
    if name in _RESERVED:
        raise InputError(f"layertime uses the stage name {name} itself.", remedy="Choose another.")
    if (timed := _current.get()) is None:
        yield
        return
    timed.lap(timed.open[-1])
    timed.open.append(name)
    timed.has_stages = True
    try:
        yield
    finally:
        timed.lap(timed.open.pop())


@contextlib.contextmanager
def timing_stages(lap: Callable[[str], None], whole: str) -> Iterator[None]:
    """Around a plug-in's function. If that names no stage, its time is billed to `whole`."""
    timed = _Timed(lap)
    token = _current.set(timed)
    try:
        yield
    finally:
        _current.reset(token)
    lap(REST if timed.has_stages else whole)


@dataclass(frozen=True)
class Conv:
    """What an engine is told about a convolution. The pairs are for rows and columns."""

    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape
    groups: int
    input_shape: Shape
    output_shape: Shape

    @classmethod
    def of(cls, conv: ConvShape) -> Conv:
        window = conv.window
        geometry = window.kernel, window.stride, window.pad, window.dilation
        return cls(*geometry, conv.groups, conv.input_shape, conv.output_shape)


@dataclass(frozen=True)
class EngineFunctions:
    forward: UserFunction
    backward: UserFunction | None
    supports: UserFunction | None
    flops: UserFunction | None


class Calling(Kernel[Device, LayerT]):
    is_plugin = True

    def declare(self) -> None:
        layer = self.step.layer
        # The copies and the results. What else the function allocates is not known.
        shapes = [*layer.bottoms, *layer.tops, *(param.shape for param in layer.params)]
        self.temporary_bytes = 2 * count_values(shapes) * self.dtype.itemsize
        self._has_run: set[UserFunction] = set()

    def call(
        self,
        t: Tensors,
        function: UserFunction,
        inputs: dict[str, Array],
        targets: dict[str, tuple[Shape, Array]],
        whole: str,
        *settings: Any,
    ) -> None:
        """`targets` has each result's shape, and the array for it if it is wanted."""
        xp, name, lap = t.xp, self.step.name, self.device.stopwatch()
        arguments = [*(array.copy("C") for array in inputs.values()), *settings]
        with self.device.for_plain_products():
            lap(UNBILLED)
            with timing_stages(lap, whole):
                returned = function.call(name, *arguments)
        if function not in self._has_run:  # once is enough, and on a GPU it makes the host wait
            self._has_run.add(function)
            for (label, array), copy in zip(inputs.items(), arguments, strict=False):
                if not self._are_equal(array, copy):
                    fresh = {key: each.copy("C") for key, each in inputs.items()}
                    again = [*fresh.values(), *settings]
                    raise function.changed_input(name, label, fresh[label], again)
        expected: Results = {label: shape for label, (shape, _) in targets.items()}
        results = function.arrays(name, returned, expected, xp)
        for (_, target), result in zip(targets.values(), results, strict=True):
            if target is not None:
                target[...] = 0 if result is None else result
        del arguments, returned, results  # freeing them is not the plug-in's time either
        lap(UNBILLED)

    def _are_equal(self, first: Array, second: Array) -> bool:
        download = self.device.download
        return np.array_equal(download(first), download(second), equal_nan=True)


class PluginConvolution(Calling[Convolution]):
    """`registering.py` makes a subclass of it for each engine."""

    user: ClassVar[EngineFunctions]
    is_being_checked = False

    @classmethod
    def supports(cls, step: Step) -> bool:
        layer, asks = step.layer, cls.user.supports
        if not isinstance(layer, Convolution) or isinstance(layer, Deconvolution):
            raise UnsupportedError("a plug-in takes no deconvolution")
        if not layer.is_planar:
            raise UnsupportedError("a plug-in takes one bottom of 2-D maps")
        if not layer.conv.window.is_even:
            raise UnsupportedError("a plug-in's padding must be the same before and after the map")
        if asks is not None and not asks.answer(step.name, Conv.of(layer.conv)):
            raise UnsupportedError("its supports function says no")
        return True

    def declare(self) -> None:
        super().declare()
        self.conv, wanted = Conv.of(self.layer.conv), self.step.wanted
        self.knows_its_flops = self.user.flops is not None
        self.product_flops = self._product_flops()
        self.bias = self.device.bias_kernel(self.step, self.device)
        self.buffers += self.bias.buffers
        self.stand_in: AnyKernel | None = None
        if self.step.runs_backward and self.user.backward is None:
            self.stand_in = other = self.device.kernel(self.step, DEFAULT_ENGINE)
            self.buffers += other.buffers
            self.temporary_bytes += other.temporary_bytes
            self.details["stand_in"] = f"{other.engine}'s backward"
            self.note = f"{{engine}} has no backward, so that of {other.engine} was timed"
        elif wanted.data != wanted.weights:
            self.note = "{engine} computes both gradients, though only one is needed"

    def _product_flops(self) -> int:
        if (counting := self.user.flops) is None:
            return 2 * self.layer.macs
        count = counting.call(self.step.name, self.conv)
        if not isinstance(count, int | float | np.integer | np.floating) or not 0 <= count < 1e30:
            cause = f"{counting.title} returned {count!r}. It must be a number, 0 or more."
            raise counting.error(self.step.name, cause)
        return round(count)

    def prepare(self, t: Tensors) -> None:
        self.bias.prepare(t)
        if self.stand_in:
            self.stand_in.prepare(t)

    def forward(self, t: Tensors) -> None:
        inputs, targets = {"x": t.x, "w": t.w}, {"y": (t.y.shape, t.y)}
        self.call(t, self.user.forward, inputs, targets, "convolution", self.conv)
        if t.b is not None:
            self.bias.forward(t)

    def backward(self, t: Tensors) -> None:
        if self.stand_in:
            self.stand_in.backward(t)
            return
        assert self.user.backward
        if self.is_being_checked:  # in a net, other layers' forwards come in between
            self.user.forward.call(self.step.name, (t.x + 1).copy("C"), -t.w.copy("C"), self.conv)
        if t.db is not None:
            self.bias.backward(t)
        if t.dx is not None or t.dw is not None:
            inputs = {"x": t.x, "w": t.w, "dy": t.dy}
            targets = {"dx": (t.x.shape, t.dx), "dw": (t.w.shape, t.dw)}
            self.call(t, self.user.backward, inputs, targets, "convolution", self.conv)

    def forward_stages(self) -> Stages:
        return {WHOLE: Work(self.product_flops, self.forward_work().values)}

    def backward_stages(self) -> Stages:
        if self.stand_in:
            return self.stand_in.backward_stages()
        wanted = self.step.wanted
        products = 2 if wanted.data or wanted.weights else 0
        return {WHOLE: Work(products * self.product_flops, self.backward_work().values)}

    def executes_declared_flops(self, stage: str) -> bool:
        return self.knows_its_flops or stage != WHOLE


class PluginLayerKernel(Calling["PluginLayer"]):
    engine = "plugin"
    traits = ("uncounted",)

    def declare(self) -> None:
        super().declare()
        self.note = "the plug-in's FLOPs are not counted"
        if self.layer.user_backward is None:
            self.note += ", and it has no backward, so no gradient passes to the layers before it"

    def forward(self, t: Tensors) -> None:
        layer = self.layer
        inputs = dict(zip(layer.input_names, t.bottoms, strict=True))
        self.call(t, layer.user_forward, inputs, _targets(layer.output_names, t.tops, t.tops), REST)

    def backward(self, t: Tensors) -> None:
        layer = self.layer
        assert layer.user_backward
        names = [*layer.input_names, *(f"d{name}" for name in layer.output_names)]
        inputs = dict(zip(names, [*t.bottoms, *t.top_diffs], strict=True))
        targets = _targets([f"d{name}" for name in layer.input_names], t.bottoms, t.bottom_diffs)
        self.call(t, layer.user_backward, inputs, targets, REST)


def _targets(names: list[str], like: Arrays, arrays: Arrays) -> dict[str, tuple[Shape, Array]]:
    return {name: (one.shape, array) for name, one, array in zip(names, like, arrays, strict=True)}


class PluginLayer(Layer):
    """`registering.py` makes a subclass of it for each type."""

    user_forward: ClassVar[UserFunction]
    user_backward: ClassVar[UserFunction | None]
    bottom_count = top_count = (1, MANY)
    reads_bottoms = True

    def setup(self) -> list[Shape]:
        """Only the function knows its shapes, so it is tried: twice, to see if it is random."""
        self.input_names = _names("x", len(self.bottoms))
        self.output_names = _names("y", len(self.spec.tops))
        self.tops = []
        random = np.random.default_rng(0)
        bottoms = [np.asarray(random.random(shape, np.float32)) for shape in self.bottoms]
        with np.errstate(all="ignore"):
            first, second = (self.values(np, bottoms) for _ in range(2))
        pairs = zip(first, second, strict=True)
        self.is_random = not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
        if empty := [name for name, y in zip(self.output_names, first, strict=True) if not y.size]:
            cause = f"{self.user_forward.title} returned an empty {empty[0]}."
            raise self.user_forward.error(self.spec.name, cause)
        return [top.shape for top in first]

    def passes_gradient(self, bottom: int) -> bool:
        return self.user_backward is not None

    def values(self, xp: object, bottoms: Arrays) -> Arrays:
        shapes: Sequence[Shape | None] = self.tops or [None for _ in self.output_names]
        return self._call(
            self.user_forward, bottoms, dict(zip(self.output_names, shapes, strict=True)), xp
        )

    def gradients(self, xp: object, bottoms: Arrays, top_diffs: Arrays) -> Arrays:
        assert self.user_backward
        names = [f"d{name}" for name in self.input_names]
        expected: Results = dict(zip(names, self.bottoms, strict=True))
        return self._call(self.user_backward, [*bottoms, *top_diffs], expected, xp)

    def forward(self, t: Tensors) -> Arrays:
        return self.values(t.xp, t.bottoms)

    def backward(self, t: Tensors) -> Arrays:
        return self.gradients(t.xp, t.bottoms, t.top_diffs)

    def _call(
        self, function: UserFunction, arrays: Arrays, expected: Results, xp: object
    ) -> Arrays:
        copies, name = [array.copy("C") for array in arrays], self.spec.name
        return function.arrays(name, function.call(name, *copies), expected, xp)


def _names(letter: str, count: int) -> list[str]:
    return [letter] if count == 1 else [f"{letter}{number}" for number in range(1, count + 1)]
