"""Layers that broadcast, reduce or reorder, each as a few operations of `strided.cu`."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.cuda.sources import enumerator
from layertime.backends.cuda.thread_groups import ThreadGroups
from layertime.backends.cuda.views import ABSENT, Axis, View, of_axes
from layertime.backends.kernel import LayerT
from layertime.layers import broadcasting
from layertime.layers.arithmetic import Axpy, Bias, Reduction, Scale
from layertime.layers.base import Array, Layer, Shape, Tensors
from layertime.layers.broadcasting import Reduce, broadcast_shape
from layertime.layers.shaping import Reshaping, Transposing
from layertime.support.units import ceil_div

OPERANDS = 3
TILE = 32


class Strided:
    """out = factor · operation(operands), summed along the axes on which `out` would broadcast.

    `out` is dense in some order of its axes. If anything is summed, so is the first operand, and
    it has the whole shape.
    """

    def __init__(
        self,
        kernel: GpuKernel[Any],
        operation: str,
        out: View,
        *operands: View,
        factor: float = 1,
        reduction: str = "SUM",
    ) -> None:
        self.kernel, self.factor = kernel, factor
        shape: Shape = functools.reduce(_together, [view.shape for view in operands], out.shape)
        sums = out.size < View.dense(shape).size or reduction != "SUM"
        out, views = out.broadcast_to(shape), [view.broadcast_to(shape) for view in operands]
        self.thread_groups: ThreadGroups | None = None
        self.tiles: tuple[int, tuple[Any, ...]] | None = None
        if sums:
            axes = [axis for axis, stride in enumerate(out.strides) if stride == 0]
            self.thread_groups = ThreadGroups(kernel, views[0], axes)
            arguments = [self.thread_groups.by_value(view) for view in views]
            self.ending = (enumerator(reduction), self.thread_groups.by_set(out))
        else:
            views = [view.transpose(out.memory_order()) for view in views]
            arguments = [view.argument() for view in views]
            if operation == "COPY" and factor == 1:
                self.tiles = _tiles(views[0])
        self.constants = (enumerator(operation), *arguments, *[ABSENT] * (OPERANDS - len(views)))

    def __call__(self, out: Array, *operands: Array) -> None:
        launch = self.kernel.launch
        arguments = (out, *operands, *[None] * (OPERANDS - len(operands)), self.factor)
        arguments += self.constants
        if self.thread_groups:
            self.thread_groups.launch(
                "reduce_values", 1, *arguments, *self.ending, writes_terms=False
            )
        elif self.tiles:
            blocks, geometry = self.tiles
            launch.blocks("transpose_tiles", blocks, operands[0], out, *geometry)
        else:
            launch.each("map_values", out.size, *arguments)


def _together(first: Shape, second: Shape) -> Shape:
    shape = broadcast_shape(first, second)
    assert shape is not None
    return shape


def _tiles(source: View) -> tuple[int, tuple[Any, ...]] | None:
    """The blocks and the geometry of a copy by tiles, if it transposes."""
    read = source.merged()
    innermost = next((place for place, axis in enumerate(read) if axis.stride == 1), 0)
    rows, columns = read[0].size, read[innermost].size
    if innermost == 0 or read[0].stride == 0:
        return None
    if min(rows, TILE) * min(columns, TILE) < TILE * TILE // 4:  # most threads would stand idle
        return None
    target = View.dense(of_axes(read).shape)
    written = [Axis(*axis) for axis in zip(target.shape[::-1], target.strides[::-1], strict=True)]
    matrices = [of_axes(axes[1:innermost] + axes[innermost + 1 :]) for axes in (read, written)]
    blocks = matrices[0].size * ceil_div(rows, TILE) * ceil_div(columns, TILE)
    pitches = (read[0].stride, written[innermost].stride)
    return blocks, (*(view.argument() for view in matrices), rows, columns, *pitches)


# An operation, and its operands: the places of some inputs, which are the bottoms and then the
# parameters, or DY.
Recipe = tuple[Any, ...]
DY = -1


class Recipes(NamedTuple):
    value: Recipe
    gradients: list[Recipe]  # one for each input, before it is summed to that input's shape


class ByRecipes(GpuKernel[LayerT]):
    def recipes(self) -> Recipes:
        raise NotImplementedError

    def input_views(self) -> list[View]:
        """Shaped to broadcast against the top."""
        return [self.view(edge) for edge in self.step.bottoms]

    def declare(self) -> None:
        recipes, wanted = self.recipes(), self.step.wanted
        views = [*self.input_views(), self.view(self.step.tops[0])]

        def planned(out: int, recipe: Recipe) -> tuple[Strided, tuple[int, ...]]:
            operation, places = recipe[0], recipe[1:]
            return Strided(self, operation, views[out], *(views[p] for p in places)), places

        self.value = planned(DY, recipes.value)
        places = [
            place for place, is_wanted in enumerate(wanted.bottoms + wanted.params) if is_wanted
        ]
        # The first bottom's comes last, because in place it overwrites dy.
        self.gradients = {place: planned(place, recipes.gradients[place]) for place in places[::-1]}
        if len(places) > 1:
            self.traits = ("several_passes",)
        self.functions = self.step.layer.functions

    def forward(self, t: Tensors) -> None:
        (operation, places), inputs = self.value, [*t.bottoms, *t.params]
        operation(t.y, *(inputs[place] for place in places))

    def backward(self, t: Tensors) -> None:
        arrays, diffs = [*t.bottoms, *t.params, t.dy], [*t.bottom_diffs, *t.param_diffs]
        for out, (operation, places) in self.gradients.items():
            is_there_already = diffs[out] is t.dy and places == (DY,)  # a Bias in place
            if not is_there_already:
                operation(diffs[out], *(arrays[place] for place in places))


PASS_ON: Recipe = ("COPY", DY)
BINARY: dict[type[Layer], Recipes] = {
    broadcasting.Add: Recipes(("ADD", 0, 1), [PASS_ON, PASS_ON]),
    broadcasting.Sub: Recipes(("SUBTRACT", 0, 1), [PASS_ON, ("NEGATE", DY)]),
    broadcasting.Mul: Recipes(("MULTIPLY", 0, 1), [("MULTIPLY", DY, 1), ("MULTIPLY", DY, 0)]),
    broadcasting.Div: Recipes(("DIVIDE", 0, 1), [("DIVIDE", DY, 1), ("BY_DIVISOR", DY, 0, 1)]),
    broadcasting.Pow: Recipes(("RAISE", 0, 1), [("BY_BASE", DY, 0, 1), ("BY_EXPONENT", DY, 0, 1)]),
    broadcasting.Max: Recipes(
        ("LARGER", 0, 1), [("IF_AT_LEAST", DY, 0, 1), ("IF_BELOW", DY, 0, 1)]
    ),
    broadcasting.Min: Recipes(
        ("SMALLER", 0, 1), [("IF_AT_LEAST", DY, 1, 0), ("IF_BELOW", DY, 1, 0)]
    ),
}


class BinaryKernel(ByRecipes[broadcasting.Binary]):
    def recipes(self) -> Recipes:
        return BINARY[type(self.layer)]


class ExpandKernel(ByRecipes[broadcasting.Expand]):
    def recipes(self) -> Recipes:
        return Recipes(("COPY", 0), [PASS_ON])


class AxpyKernel(ByRecipes[Axpy]):
    def recipes(self) -> Recipes:
        gradients: list[Recipe] = [("MULTIPLY", DY, 1), ("MULTIPLY", DY, 0), PASS_ON]
        return Recipes(("MULTIPLY_ADD", 0, 1, 2), gradients)

    def input_views(self) -> list[View]:
        factors, *others = super().input_views()
        return [factors.reshape(self.layer.spread), *others]


class BiasOrScaleKernel(ByRecipes[Bias | Scale]):
    """Any Bias, and any Scale but one by a parameter for each channel."""

    def recipes(self) -> Recipes:
        if isinstance(self.layer, Bias):
            return Recipes(("ADD", 0, 1), [PASS_ON, PASS_ON])
        value: Recipe = ("MULTIPLY_ADD", 0, 1, 2) if self.layer.has_bias else ("MULTIPLY", 0, 1)
        return Recipes(value, [("MULTIPLY", DY, 1), ("MULTIPLY", DY, 0), PASS_ON])

    def input_views(self) -> list[View]:
        self.require_caffe_order(*(weight.data for weight in self.step.weights))
        x, *operands = super().input_views()
        operands += [View.dense(param.shape) for param in self.layer.params]
        return [x, *(view.reshape(self.layer.spread) for view in operands)]


# What each term is, how the terms are combined, the gradient, and how many of dy, x and y it reads.
REDUCTIONS = {
    "SUM": ("COPY", "SUM", "COPY", 1),
    "MEAN": ("COPY", "SUM", "COPY", 1),
    "ASUM": ("MAGNITUDE", "SUM", "TIMES_SIGN", 2),
    "SUMSQ": ("SQUARED", "SUM", "MULTIPLY", 2),
    "L2": ("SQUARED", "ROOT_OF_SUM", "TIMES_DIRECTION", 3),
    "MAX": ("COPY", "MAXIMUM", None, 3),
    "MIN": ("NEGATE", "MAXIMUM", None, 3),  # with a factor of -1
}


class ReduceKernel(GpuKernel[Reduce | Reduction]):
    def declare(self) -> None:
        layer, x, y = self.layer, self.view(self.step.bottoms[0]), self.view(self.step.tops[0])
        if isinstance(layer, Reduce):
            y = y.reshape(layer.kept)
            factor = {"MEAN": 1 / layer.terms, "MIN": -1}.get(layer.operation, 1)
        else:
            y, factor = y.reshape(y.shape + (1,) * (len(x.shape) - len(y.shape))), layer.factor
        term, reduction, gradient, self.operands = REDUCTIONS[layer.operation]
        if isinstance(layer, Reduce) and layer.operation == "MEAN":  # 41 × (1 / 41) is below 1
            self.value = Strided(self, term, y, x, reduction="AVERAGE")
        else:
            self.value = Strided(self, term, y, x, factor=factor, reduction=reduction)
        self.extremes: ThreadGroups | None = None
        if gradient:
            factor *= 2 if layer.operation == "SUMSQ" else 1
            self.gradient = Strided(self, gradient, x, *(y, x, y)[: self.operands], factor=factor)
        else:
            assert isinstance(layer, Reduce)
            self.extremes = ThreadGroups(self, x, layer.axes)
            self.views = (self.extremes.by_value(x), self.extremes.by_value(y))
            self.traits = ("several_passes",) if self.step.runs_backward else ()

    def forward(self, t: Tensors) -> None:
        self.value(t.y, t.x)

    def backward(self, t: Tensors) -> None:
        if self.extremes:
            self.extremes.launch("share_among_extremes", 1, t.x, t.y, t.dy, t.dx, *self.views)
        else:
            self.gradient(t.dx, *(t.dy, t.x, t.y)[: self.operands])


class Reordering(GpuKernel[LayerT]):
    def in_the_tops_order(self, x: View) -> View:
        return x

    def declare(self) -> None:
        bottom, top = self.step.bottoms[0], self.step.tops[0]
        x, y = self.in_the_tops_order(self.view(bottom)), self.view(top)
        if len(x.merged()) == 1:  # which can take any shape
            x = x.reshape(y.shape)
        y = y.reshape(x.shape)
        self.there, self.back = Strided(self, "COPY", y, x), Strided(self, "COPY", x, y)

    def forward(self, t: Tensors) -> None:
        self.there(t.y, t.x)

    def backward(self, t: Tensors) -> None:
        self.back(t.dx, t.dy)


class TransposingKernel(Reordering[Transposing]):
    def in_the_tops_order(self, x: View) -> View:
        return x.reshape(self.layer.grid).transpose(self.layer.order)


class ReshapingKernel(Reordering[Reshaping]):
    """For a reshape that cannot be a view, because one side is an image."""
