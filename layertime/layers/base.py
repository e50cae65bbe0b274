"""The contract that every layer type fulfils."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, ClassVar

from layertime.errors import InputError, Kind, Problem, did_you_mean
from layertime.layers.work import Columns, Gemm, Trait, Wanted, Work, multiplying
from layertime.spec.netspec import LayerSpec, Message
from layertime.spec.schema import declare_block, is_about_geometry
from layertime.support.units import plural, shape_text

Array = Any  # a NumPy or a CuPy array
Shape = tuple[int, ...]
Arrays = Sequence[Array]
MANY = 10**9


@dataclass(frozen=True)
class Values:
    """What synthetic data may hold: uniform in [low, high), by default with unit variance.

    Bounds given as tuples apply to successive elements in turn, such as a box's coordinates.
    """

    low: float | tuple[float, ...] = -math.sqrt(3)
    high: float | tuple[float, ...] = math.sqrt(3)
    whole: bool = False
    gaussian: bool = False  # then low and high lie one standard deviation from the mean


NEAR_ONE = Values(0.9, 1.1)
SMALL = Values(-0.1, 0.1)
POSITIVE = Values(0.2, 1.0)


def labels(classes: int) -> Values:
    return Values(0, classes, whole=True)


def mask(shape: Shape) -> Values:
    """Ones, and a 0 at the end of each row: whichever of the two hides, a softmax has some left."""
    length = shape[-1] if shape else 1
    row = (1,) * max(length - 1, 1) + (0,) * (length > 1)
    return Values(row, row)


@dataclass(frozen=True)
class Param:
    shape: Shape
    values: Values = SMALL
    learned: bool = True  # false for running statistics, which get no gradient


def weights(shape: Shape, fan_in: int) -> Param:
    """Weights that keep the scale of a signal which has passed a ReLU."""
    bound = math.sqrt(6 / fan_in)
    return Param(shape, Values(-bound, bound))


@dataclass
class Tensors:
    """The arrays of one layer, in Caffe's shapes. A gradient that is not wanted is None."""

    xp: Any  # numpy or cupy
    uniform: Callable[[Shape], Array]  # fresh random numbers in [0, 1)
    bottoms: Arrays
    params: Arrays
    tops: Arrays
    top_diffs: Arrays
    bottom_diffs: Arrays
    param_diffs: Arrays
    constants: dict[str, Array] = field(default_factory=dict)
    saved: dict[str, Array] = field(default_factory=dict)  # from forward, for backward

    def __post_init__(self) -> None:
        self.x, self.dx = nth(self.bottoms, 0), nth(self.bottom_diffs, 0)
        self.y, self.dy = nth(self.tops, 0), nth(self.top_diffs, 0)
        # For layers with weights and perhaps a bias.
        self.w, self.dw = nth(self.params, 0), nth(self.param_diffs, 0)
        self.b, self.db = nth(self.params, 1), nth(self.param_diffs, 1)

    @property
    def gradients(self) -> list[Array]:
        """All that backward writes."""
        return [diff for diff in (*self.bottom_diffs, *self.param_diffs) if diff is not None]


def nth(arrays: Arrays, index: int) -> Array:
    """None if there are not that many."""
    return arrays[index] if index < len(arrays) else None


def count_values(shapes: Iterable[Shape]) -> int:
    return sum(math.prod(shape) for shape in shapes)


class Layer:
    """What a layer type means. Subclassing it with `types` set registers the type."""

    registry: ClassVar[dict[str, type[Layer]]] = {}
    plugins: ClassVar[
        dict[str, type[Layer]]
    ] = {}  # apart, since one may have a `Strict` type's name

    types: ClassVar[tuple[str, ...]] = ()
    block: ClassVar[str] = ""  # the field that holds its settings
    bottom_count: ClassVar[tuple[int, int]] = (1, 1)
    top_count: ClassVar[tuple[int, int]] = (1, 1)
    loss_weight: ClassVar[float] = 0.0
    in_place: ClassVar[bool] = False  # its top may be its bottom's own array
    bottoms_with_values: ClassVar[int] = MANY  # those after them lend only their shapes
    moves_values: ClassVar[bool] = False  # labels that pass through it stay labels
    linear: ClassVar[bool] = False  # scaling its parameters scales its output
    ragged_axis: ClassVar[int | None] = None  # the top axis whose length depends on the data

    own_kernel: ClassVar[Any] = None  # a plug-in's, which serves every device

    # Which data backward looks at; the planner keeps in-place layers from overwriting those.
    reads_bottoms = False
    reads_tops = False
    is_random = False
    ignores_propagate_down = False  # a quirk of Caffe's that `-backward caffe` repeats
    # For the planner's choice of layouts: whether its 4-D blobs are N, C, H, W images, and
    # whether its tops follow its bottoms value for value, so that all had best lie alike.
    on_images = False
    keeps_layout = False
    # For following the batch: a letter for each axis of each bottom, then of each top. The places
    # along a letter stay apart, and "." is an axis along which it works. Most types state none.
    axis_names: Sequence[str] = ()
    places_named = 0  # how many its blobs must tell apart, if any holds indices

    # Without multiply-adds to count, FLOPs are these for each element: forward, backward.
    flops_per_element: tuple[float, float] = (0, 0)
    functions: tuple[str, ...] = ()  # the transcendental ones that the plain version evaluates
    traits: tuple[Trait, ...] = ()  # of the plain version
    columns: Columns | None = None

    def __init_subclass__(cls) -> None:
        registry = Layer.plugins if cls.own_kernel else Layer.registry
        registry.update(dict.fromkeys(vars(cls).get("types", ()), cls))

    def __init__(self, spec: LayerSpec, bottoms: Sequence[Shape]) -> None:
        self.spec = spec
        self.config: Message = spec.fields[self.block] if self.block else spec.fields
        self.bottoms = list(bottoms)
        self.params: list[Param] = []
        self.saved_elements = 0  # what the plain forward keeps for backward
        self._refuse_unread_geometry()
        self._check_count("bottom", len(bottoms), *self.bottom_count)
        if spec.tops or not self.loss_weight:  # Caffe gives a loss its top automatically
            self._check_count("top", len(spec.tops), *self.top_count)
        self.tops = self.setup()

    def _refuse_unread_geometry(self) -> None:
        """Ignoring such a fork's field would time a layer of another shape."""
        for name in filter(is_about_geometry, self.config.ignored if self.block else ()):
            raise self.spec.error(
                f"layertime does not read {name}, which would change this layer's shape.",
                self.config.place_of(name),
                remedy="Write it in Caffe's own fields, or remove it.",
                kind=Kind.BAD_SETTING,
            )

    def setup(self) -> list[Shape]:
        """Check the settings, declare parameters, and return the top shapes."""
        return [self.bottoms[0]]

    def with_bottoms(self, bottoms: Sequence[Shape]) -> Layer:
        """The same layer on bottoms of other shapes."""
        return type(self)(self.spec, bottoms)

    def forward(self, t: Tensors) -> Arrays:
        """One array for each top."""
        raise NotImplementedError

    def backward(self, t: Tensors) -> Arrays:
        """Gradients of the bottoms, then of the parameters. Those not wanted may be None."""
        raise NotImplementedError

    def geometry(self) -> str:
        """Its window in words, if it has one."""
        return ""

    def forward_gemms(self) -> list[Gemm]:
        """The layer's matrix products, by the direct algorithm."""
        return []

    @cached_property
    def macs(self) -> int:
        return sum(gemm.macs for gemm in self.forward_gemms())

    def weight_uses(self) -> list[int]:
        """For each weight matrix, the multiply-adds that one weight takes part in, forward."""
        return []

    def forward_work(self) -> Work:
        """By default, a layer reads all of its bottoms and parameters and writes its tops."""
        values = self.values_read() + count_values(self.tops)
        if gemms := self.forward_gemms():
            return multiplying(gemms, values)
        forward, _ = self.flops_per_element
        return Work(round(forward * self.elements()), values)

    def backward_work(self, wanted: Wanted) -> Work:
        shapes = [*compress(self.bottoms, wanted.bottoms)]
        shapes += [param.shape for param in compress(self.params, wanted.params)]
        values = self.values_read_backward(wanted) + count_values(shapes)
        if self.macs:
            return multiplying(self.backward_gemms(wanted), values)
        return Work(self.backward_flops(wanted), values)

    def forward_work_in_place(self) -> Work:
        """When the top is the bottom's own array, which spares a mere copy."""
        return self.forward_work()

    def backward_work_in_place(self, wanted: Wanted) -> Work:
        return self.backward_work(wanted)

    def elements(self) -> int:
        """What `flops_per_element` counts: the values of the largest blob."""
        return max(math.prod(shape) for shape in self.bottoms + self.tops)

    def values_read(self) -> int:
        return count_values(self.bottoms) + count_values(param.shape for param in self.params)

    def values_read_backward(self, wanted: Wanted) -> int:
        read = count_values(self.tops)  # their gradients
        if self.reads_tops:
            read += count_values(self.tops)
        if self.reads_bottoms:
            read += count_values(self.bottoms)
        if wanted.data:
            read += count_values(param.shape for param in self.params)
        return read

    def backward_gemms(self, wanted: Wanted) -> list[Gemm]:
        return []

    def backward_flops(self, wanted: Wanted) -> int:
        _, backward = self.flops_per_element
        return round(backward * self.elements())

    def passes_gradient(self, bottom: int) -> bool:
        """False for labels, masks and bottoms that only lend their shape."""
        return True

    def accepts(self, bottom: int) -> Values | None:
        """What synthetic input must hold to be valid here, if not any numbers will do."""
        return None

    def constants(self) -> dict[str, Array]:
        """NumPy arrays that depend on shapes alone, put on the device once."""
        return {}

    def temporary_elements(self) -> int:
        """A bound on what the plain version allocates while it runs."""
        return 2 * count_values(self.bottoms + self.tops)

    def error(self, cause: str, field: str = "", *, remedy: str = "") -> InputError:
        """An error at the setting `field`, or else at the layer."""
        place = self.config.place_of(field) if field in self.config else self.spec.place
        return self.spec.error(cause, place, remedy=remedy, field=field)

    def bad_setting(self, cause: str, field: str = "", *, remedy: str = "") -> InputError:
        """An error that no other shape of the bottoms would cure."""
        place = self.config.place_of(field) if field in self.config else self.spec.place
        return self.spec.error(cause, place, remedy=remedy, field=field, kind=Kind.BAD_SETTING)

    def positive(self, name: str) -> int:
        """A setting that must be present and at least 1."""
        value: int | None = self.config[name]
        if value is None:
            raise self.bad_setting(f"{name} is missing.", remedy=f"Set it in {self.config.kind}.")
        if value < 1:
            raise self.bad_setting(f"{name} is {value}.", name, remedy="It must be at least 1.")
        return value

    def axis(self, name: str = "axis") -> int:
        """An axis of the first bottom; negative values count from the end."""
        value: int = self.config[name]
        rank = len(self.bottoms[0])
        if not -rank <= value < rank:
            raise self.error(f"{name} {value} is not an axis of {self.describe(0)}.", name)
        return value % rank

    def image(self, bottom: int = 0) -> Shape:
        """The N, C, H and W of a bottom that must have them."""
        if len(self.bottoms[bottom]) != 4:
            raise self.error(f"{self.describe(bottom)} must have four axes: N, C, H and W.")
        return self.bottoms[bottom]

    def require_axes(self, least: int, bottom: int = 0) -> None:
        if len(self.bottoms[bottom]) < least:
            raise self.error(f"{self.describe(bottom)} must have at least {least} axes.")

    def require_shape(self, bottom: int, shape: Shape) -> None:
        if self.bottoms[bottom] != shape:
            raise self.error(f"{self.describe(bottom)} must be {shape_text(shape)} to match.")

    def require_count(self, bottom: int, count: int) -> None:
        if math.prod(self.bottoms[bottom]) != count:
            raise self.error(f"{self.describe(bottom)} must hold {count:,} values to match.")

    def describe(self, bottom: int) -> str:
        return f"bottom {self.spec.bottoms[bottom]} ({shape_text(self.bottoms[bottom])})"

    def _check_count(self, noun: str, count: int, least: int, most: int) -> None:
        if not least <= count <= most:
            bound = "" if least == most else "at least " if count < least else "at most "
            wanted = plural(least if count < least else most, noun)
            raise self.spec.error(f"{self.spec.type} takes {bound}{wanted}, but has {count}.")


def find_type(name: str, with_plugins: bool = True) -> tuple[str, type[Layer]] | None:
    """A type's proper name and class. Old files write INNER_PRODUCT for InnerProduct."""
    known = ChainMap(Layer.plugins if with_plugins else {}, Layer.registry)
    if name in known:
        return name, known[name]
    squeezed = "SOFTMAXWITHLOSS" if name == "SOFTMAX_LOSS" else name.replace("_", "")
    return next((item for item in known.items() if item[0].upper() == squeezed), None)


def suggest_type(name: str) -> str:
    return did_you_mean(name, Layer.registry | Layer.plugins, cutoff=0.75)


def around(shape: Shape, axis: int, axes: int = 1) -> tuple[int, int, int]:
    """The element counts before, in and after `axes` axes that start at `axis`."""
    stop = axis + axes
    return math.prod(shape[:axis]), math.prod(shape[axis:stop]), math.prod(shape[stop:])


def axis_letters(rank: int, without: Container[int] = ()) -> str:
    return "".join("." if axis in without else chr(ord("a") + axis) for axis in range(rank))


class Disputed(Layer):
    """Settings that it refuses may be another fork's, so `-skip-unsupported` leaves it out."""


class Strict(Disputed):
    """A type with settings of layertime's own, whose name a fork may use for something else.

    Ignoring what it cannot read would time the fork's layer as this one, so it refuses instead.
    A plug-in may take its name too, and then stands for it in prototxts.
    """

    settings: ClassVar[str] = ""  # the fields of its block, written as in `spec/schema.py`

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "settings" in vars(cls):
            declare_block(cls.block, cls.settings)

    def __init__(self, spec: LayerSpec, bottoms: Sequence[Shape]) -> None:
        if problem := self._foreign_setting(spec):
            remedy = problem.remedy or f"If this is a fork's {spec.type}, add -skip-unsupported."
            raise spec.error(problem.cause, problem.place, remedy=remedy, kind=Kind.BAD_SETTING)
        super().__init__(spec, bottoms)

    def _foreign_setting(self, spec: LayerSpec) -> Problem | None:
        unread = spec.fields.unread
        if self.block in unread:
            return unread[self.block]
        places = {name: problem.place for name, problem in unread.items()}
        for name in spec.fields.values:
            if name.endswith("_param"):
                places[name] = spec.fields.place_of(name)
        for name, place in places.items():
            if name != self.block:
                cause = f"layertime's {spec.type} has no {name}."
                hint = did_you_mean(name, [self.block], cutoff=0.9)
                return Problem(Kind.BAD_SETTING, cause, hint, place)
        return None
