"""Decides which gradients each layer computes, and adds the Splits at which they are summed."""

from __future__ import annotations

from itertools import compress

from layertime.graph.plan import Edge, Step
from layertime.layers.base import Strict
from layertime.layers.routing import Split
from layertime.layers.work import Wanted
from layertime.spec.build import build_message
from layertime.spec.netspec import Origin, layer_spec


def assign_loss_weights(steps: list[Step]) -> None:
    for step in steps:
        spec = step.layer.spec
        written = spec.fields["loss_weight"]
        if written and len(written) != len(step.tops):
            cause = "loss_weight must be given once for each top, or not at all."
            raise spec.error(cause, spec.fields.place_of("loss_weight"))
        for edge, weight in zip(step.tops, written or [step.layer.loss_weight], strict=False):
            edge.loss_weight = weight


def choose_gradients(
    steps: list[Step], outputs: list[Edge], mode: str, force: bool, origin: Origin
) -> None:
    """Set each step's `wanted`. `docs/timing.md` explains the modes."""
    losses = {edge for step in steps for edge in step.tops if edge.loss_weight}
    if mode == "full" and not losses:
        losses = set(outputs)
    if mode == "full" and origin.is_module:
        _as_autograd(steps, losses, origin.inputs_with_gradient)
        return
    needs, passes_down = _follow_parameters(steps)
    _prune_by_losses(steps, losses, needs, passes_down)
    for step in steps:
        layer = step.layer
        always = force or (mode == "caffe" and layer.ignores_propagate_down)
        bottoms = [
            (flag or always) and layer.passes_gradient(index)
            for index, flag in enumerate(passes_down[step])
        ]
        params = [param.learned for param in layer.params] if force else _learning(step)
        # `caffe time` calls every layer's backward, whether the net needs it or not.
        runs = mode != "none" and (needs[step] or force or mode == "caffe")
        step.wanted = Wanted(
            bottoms=tuple(runs and flag for flag in bottoms),
            params=tuple(runs and flag for flag in params),
        )


def _as_autograd(steps: list[Step], losses: set[Edge], inputs: tuple[str, ...]) -> None:
    """Where a gradient cannot pass, PyTorch computes none for what follows either. Caffe does."""
    requiring = {edge for step in steps for edge in step.tops if edge.name in inputs}
    for step in steps:
        is_open = step.layer.spec.fields["propagate_down"] or [True] * len(step.bottoms)
        bottoms = tuple(
            edge in requiring and is_open[index] and step.layer.passes_gradient(index)
            for index, edge in enumerate(step.bottoms)
        )
        step.wanted = Wanted(bottoms, tuple(_learning(step)))
        if step.runs_backward:
            requiring.update(step.tops)
    reached = set(losses)
    for step in reversed(steps):
        if reached.isdisjoint(step.tops):
            step.wanted = Wanted((False,) * len(step.bottoms), (False,) * len(step.layer.params))
        reached.update(compress(step.bottoms, step.wanted.bottoms))


def _learning(step: Step) -> list[bool]:
    rates = [entry["lr_mult"] for entry in step.layer.spec.fields["param"]]
    return [
        param.learned and (index >= len(rates) or rates[index] != 0)
        for index, param in enumerate(step.layer.params)
    ]


def _follow_parameters(steps: list[Step]) -> tuple[dict[Step, bool], dict[Step, list[bool]]]:
    """A gradient is of use only downstream of a parameter that learns."""
    downstream: set[Edge] = set()
    needs, passes_down = {}, {}
    for step in steps:
        spec, flags = step.layer.spec, [edge in downstream for edge in step.bottoms]
        if isinstance(step.layer, Strict):  # as in PyTorch, a comparison or an index ends it
            flags = [flag and step.layer.passes_gradient(i) for i, flag in enumerate(flags)]
        written = spec.fields["propagate_down"] if step.bottoms else []
        if written and len(written) != len(flags):
            cause = "propagate_down must be given once for each bottom, or not at all."
            raise spec.error(cause, spec.fields.place_of("propagate_down"))
        passes_down[step] = list(written or flags)
        needs[step] = any(flags) or any(_learning(step))
        if needs[step]:
            downstream.update(step.tops)
    return needs, passes_down


def _prune_by_losses(
    steps: list[Step],
    losses: set[Edge],
    needs: dict[Step, bool],
    passes_down: dict[Step, list[bool]],
) -> None:
    """And it exists only upstream of a loss, along a path that no layer blocks."""
    upstream, blocked = set(losses), set[Edge]()
    for step in reversed(steps):
        contributes = not upstream.isdisjoint(step.tops)
        if not contributes or (needs[step] and blocked.issuperset(step.tops)):
            needs[step], passes_down[step] = False, [False] * len(step.bottoms)
        if contributes:
            upstream.update(step.bottoms)
        flags = zip(step.bottoms, passes_down[step], strict=True)
        blocked.update(edge for edge, flag in flags if not flag)


def insert_splits(steps: list[Step]) -> list[Step]:
    readers: dict[Edge, list[tuple[Step, int]]] = {}
    for step in steps:
        for index, edge in enumerate(step.bottoms):
            readers.setdefault(edge, []).append((step, index))
    result = []
    for step in steps:
        result.append(step)
        for index, edge in enumerate(step.tops):
            own = readers.get(edge, [])
            for reader, _ in own:
                if isinstance(reader.layer, Split):  # one that the model spells out
                    reader.module = step.module
            ways = len(own)
            if edge.loss_weight:  # being a loss counts as one more reader, the first
                ways += 1
            if ways > 1:
                split = _split(step, index, ways)
                result.append(split)
                split.tops[0].loss_weight, edge.loss_weight = edge.loss_weight, 0.0
                for (reader, position), copy in zip(own, split.tops[-len(own) :], strict=True):
                    reader.bottoms[position] = copy
    return result


def _split(source: Step, top: int, ways: int) -> Step:
    edge, after = source.tops[top], source.layer.spec
    name = f"{edge.name}_{source.name}_{top}_split"
    names = tuple(f"{name}_{way}" for way in range(ways))
    fields = {"name": name, "type": "Split", "bottom": edge.name, "top": names}
    spec = layer_spec(build_message("layer", fields, after.place), after.phase)
    tops = [Edge(name, edge.shape) for name in names]
    return Step(name, "Split", Split(spec, [edge.shape]), [edge], tops, source.module)
