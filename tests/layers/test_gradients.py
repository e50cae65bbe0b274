"""Every backward against finite differences of its forward, in float64."""

import numpy as np
import pytest

from layertime.binding.filling import fill_net
from layertime.layers.base import Layer
from layertime.layers.elementwise import FORMULAS
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions
from layertime.verify.reference import plain_reference
from tests.helpers import FORCE, plan_of, slope_by_differences
from tests.layers.cases import DIFFERENTIABLE, one

OPERANDS = [("a", (2, 3, 4)), ("b", (3, 1)), ("c", (4,))]
CASES = DIFFERENTIABLE | {
    kind: one(kind, **dict(OPERANDS[: len(formula.slopes)]))
    for kind, formula in FORMULAS.items()
    if any(formula.slopes)
}


@pytest.mark.parametrize("plain", [True, False], ids=["plain", "tuned"])
@pytest.mark.parametrize("case", CASES)
def test_slope_along_a_random_direction(case, plain):
    plan, random = plan_of(FORCE + CASES[case]), np.random.default_rng(0)
    net = plain_reference(plan) if plain else set_up(plan, DeviceOptions(precision="fp64"))
    fill_net(net)
    weights = {edge: random.standard_normal(edge.shape) for edge in plan.outputs}

    def objective():
        net.forward()
        return sum((net.arrays[edge.data] * weight).sum() for edge, weight in weights.items())

    objective()
    for edge, weight in weights.items():
        net.arrays[edge.diff][...] = weight
    net.backward()
    computed = {slot for step in plan.steps for slot in step.gradients}
    variables = [item for item in (*plan.inputs, *plan.weights()) if item.diff in computed]
    assert variables
    for variable in variables:
        values, direction = net.arrays[variable.data], random.standard_normal(variable.data.shape)
        wanted = slope_by_differences(objective, values, direction)
        slope = (net.arrays[variable.diff] * direction).sum()
        assert slope == pytest.approx(wanted, rel=1e-5, abs=1e-7)


def test_no_type_with_a_gradient_is_left_out():
    covered = {type(step.layer) for text in DIFFERENTIABLE.values() for step in plan_of(text).steps}
    others = {kind.__name__ for kind in set(Layer.registry.values()) - covered}
    assert others == {
        "Accuracy",
        "ArgMax",
        "ArgMin",
        "Cast",
        "Constant",
        "DetectionOutput",
        "DynamicQuantize",
        "Noise",
        "PriorBox",
        "Quantize",  # its gradient ignores the rounding, and is tested against PyTorch's
        "Silence",
        "Threshold",
    }
