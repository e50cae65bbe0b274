"""Arithmetic on blobs that broadcast. Each layer is a few operations of `kernels/strided.cu`."""

from __future__ import annotations

from typing import Any, NamedTuple

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.cuda.strided import Strided
from layertime.backends.cuda.views import View
from layertime.backends.kernel import LayerT
from layertime.layers import broadcasting
from layertime.layers.arithmetic import Axpy, Bias, Scale
from layertime.layers.base import Layer, Tensors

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
    """Of Scales it gets only those whose axes `ScaleKernel` cannot take channels-last."""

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
