"""`-fuse`: finds the runs of layers that a runtime would make one step of.

A layer joins the run before it only if it is that value's only reader. A value with several readers
goes to a Split first, which joins nothing. The fused step takes the place of its first member.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from layertime.graph.plan import Edge, Step
from layertime.layers.activation import Activation, PReLU
from layertime.layers.arithmetic import Eltwise, Scale
from layertime.layers.batch_norm import Normalizing
from layertime.layers.convolution import Convolution, Deconvolution
from layertime.layers.fused import Fused, FusedConvolution, FusedNormalization, FusedSum
from layertime.layers.work import Wanted

Test = Callable[[Step], bool]


def fuse(steps: list[Step], inference: bool) -> list[Step]:
    readers = {edge: step for step in steps for edge in step.bottoms}
    computed: set[Edge] = set()
    absorbed: set[Step] = set()

    def adds_a_computed_blob(step: Step) -> bool:
        return _is_sum(step) and len(step.bottoms) == 2 and not computed.isdisjoint(step.bottoms)

    result = []
    for step in steps:
        if step in absorbed:
            continue
        kind: type[Fused]
        followers: list[Test]
        if inference and _is_convolution(step):
            kind = FusedConvolution
            followers = [_is_fixed_norm, _is_scale, adds_a_computed_blob, _is_activation]
        elif _is_norm(step):
            kind, followers = FusedNormalization, [_is_scale, _is_activation]
        elif _is_scale(step):
            kind, followers = FusedNormalization, [_is_activation]
        elif _is_sum(step):
            kind, followers = FusedSum, [_is_activation]
        else:
            kind, followers = Fused, []
        members = _run_from(step, followers, readers)
        absorbed.update(members)
        result.append(_joined(kind, members) if len(members) > 1 else step)
        result[-1].has_fixed_weights = inference
        computed.update(result[-1].tops)
    return result


def _run_from(first: Step, followers: Sequence[Test], readers: dict[Edge, Step]) -> list[Step]:
    """Each test may admit one more member, in the order given."""
    members = [first]
    for may_follow in followers:
        last = members[-1]
        reader = readers.get(last.tops[0])
        if reader is not None and may_follow(reader) and _gradients_connect(last, reader):
            members.append(reader)
    return members


def _gradients_connect(earlier: Step, later: Step) -> bool:
    """Not where `propagate_down` has cut the way, or the later layer has no slope."""
    return not earlier.runs_backward or later.wanted.data


def _joined(kind: type[Fused], members: list[Step]) -> Step:
    inside = {member.tops[0] for member in members}
    bottoms = [
        (edge, wanted)
        for member in members
        for edge, wanted in zip(member.bottoms, member.wanted.bottoms, strict=True)
        if edge not in inside
    ]
    return Step(
        name="+".join(member.name for member in members),
        type="+".join(member.type for member in members),
        layer=kind([member.layer for member in members]),
        bottoms=[edge for edge, _ in bottoms],
        tops=members[-1].tops,
        module=members[0].module,
        wanted=Wanted(
            bottoms=tuple(wanted for _, wanted in bottoms),
            params=tuple(wanted for member in members for wanted in member.wanted.params),
        ),
        members=members,
    )


def _is_convolution(step: Step) -> bool:
    layer = step.layer
    return (
        isinstance(layer, Convolution) and layer.is_planar and not isinstance(layer, Deconvolution)
    )


def _is_norm(step: Step) -> bool:
    return isinstance(step.layer, Normalizing)


def _is_fixed_norm(step: Step) -> bool:
    return isinstance(step.layer, Normalizing) and not step.layer.uses_batch


def _is_scale(step: Step) -> bool:
    return isinstance(step.layer, Scale) and step.layer.is_per_channel


def _is_sum(step: Step) -> bool:
    layer = step.layer
    if not isinstance(layer, Eltwise):
        return False
    return layer.operation == "SUM" and all(factor == 1 for factor in layer.coefficients)


def _is_activation(step: Step) -> bool:
    if isinstance(step.layer, PReLU):
        return True
    return isinstance(step.layer, Activation) and step.layer.passes_gradient(0)
