"""Finds the model's layers in the graph that ONNX Runtime has made of it.

Each node that it runs keeps the name or an output of some node that it came from. The layers
that are left over were fused into a neighbour.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

import onnx

from layertime.graph.plan import Plan, Step
from layertime.readers.onnx.naming import UniqueNames
from layertime.results.result import OWN_WORK
from layertime.runtimes.base import Row
from layertime.runtimes.onnx_graphs import Graph
from layertime.spec.netspec import HELPER_TYPES

_NUMBER = re.compile(r"node#(\d+)#(?:#\d+)?")
# What it adds to a value's name: if it computes fp16 in fp32, and in a node for blocked layouts.
_AFFIXES = re.compile(r"^InsertedPrecisionFreeCast_|(_bn|_mul)?_nchwc(_token_\d+)?$")
_PRODUCT = re.compile("Conv|Gemm|MatMul")
_CHANGES_OF_LAYOUT = ("ReorderInput", "ReorderOutput", "MemcpyFromHost", "MemcpyToHost")
_BEFORE_WHAT_THEY_JOIN = ("Pad", "Permute", "Dequantize")
_NEVER_FUSED = (*HELPER_TYPES, "Data")

Part = Step | int  # or the index of a node for which layertime has no layer


class NodeRows:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        """Numbers the graph's nodes, so that the names made from theirs can be traced."""
        self._plan, nodes = plan, graph.model.graph.node
        self._parts: list[Part] = [step or index for index, step in enumerate(graph.steps)]
        self._own = [(node.name or node.output[0], node.op_type) for node in nodes]
        self._makers = {
            name: index for index, node in enumerate(nodes) for name in node.output if name
        }
        self._made_by = {edge: step for step in plan.steps for edge in step.tops}
        self._reads = [list(node.input) for node in nodes]
        for index, node in enumerate(nodes):
            node.name = f"node#{index}#"

    def match(
        self, optimized: onnx.GraphProto, absorbed: dict[Step, Step]
    ) -> tuple[list[Row], dict[str, Row]]:
        """The rows in the model's order, and the row of each optimised node by its name.

        It makes those names unique, for the profile.
        """
        groups: dict[Part, list[Part]] = {}  # the parts that ran as one share a list
        turn: dict[Part, int] = {}  # when each ran
        origins = {}
        for index, node in enumerate(optimized.node):
            parts, node.name = list(self._origins(node)), f"{node.name}#{index}"
            origins[node.name] = parts
        taken = {part for parts in origins.values() for part in parts}
        for place, (node, parts) in enumerate(zip(optimized.node, origins.values(), strict=True)):
            if _PRODUCT.search(node.op_type):
                parts += self._back_to_its_product(parts, taken)
                taken.update(parts)
            for part in parts:
                turn[part] = place
                _join(groups, part, parts[0])
        for step, into in absorbed.items():
            turn[step] = turn.get(into, 0)
            _join(groups, step, into)
        values = {name for node in optimized.node for name in (*node.input, *node.output)}
        self._join_left_over(groups, turn, values)
        rows = self._rows(groups)
        own = {
            node.op_type: Row(node.op_type, OWN_WORK)
            for node in optimized.node
            if not origins[node.name]
        }
        in_order, unique = [*dict.fromkeys(rows.values()), *own.values()], UniqueNames()
        for row in in_order:
            row.name = unique.take(row.name)
        return in_order, {
            node.name: rows[origins[node.name][0]] if origins[node.name] else own[node.op_type]
            for node in optimized.node
        }

    def with_own_names(self, message: str) -> str:
        return _NUMBER.sub(lambda found: self._own[int(found[1])][0], message)

    def _origins(self, node: onnx.NodeProto) -> Iterator[Part]:
        if node.op_type in _CHANGES_OF_LAYOUT:
            return
        values = [_AFFIXES.sub("", name) for name in (node.name, *node.output)]
        numbers = [int(number) for number in _NUMBER.findall(node.name)]
        numbers += [self._makers[value] for value in values if value in self._makers]
        # A Transpose that it has put in takes over the output of the node that it follows.
        if node.op_type != "Transpose" or any(self._own[n][1] == "Transpose" for n in numbers):
            yield from (self._parts[number] for number in numbers)

    def _back_to_its_product(self, parts: list[Part], taken: set[Part]) -> list[Step]:
        """A fused product may be named after its activation. These are the layers up to that."""
        paths = [[part] for part in parts if isinstance(part, Step)]
        for path in paths:  # which grows, so that the nearest is found first
            if path[-1].layer.macs:
                return path[1:]
            makers = (self._made_by[edge] for edge in path[-1].bottoms)
            paths += [[*path, s] for s in makers if s not in taken and s.type not in _NEVER_FUSED]
        return []

    def _join_left_over(
        self, groups: dict[Part, list[Part]], turn: dict[Part, int], values: set[str]
    ) -> None:
        """Such a layer is part of the last of its makers to run, or else of its reader."""
        steps = self._plan.steps
        makers = self._made_by
        readers = {edge: step for step in steps for edge in step.bottoms}
        reads: dict[Part, set[str]] = defaultdict(set)
        for part, names in zip(self._parts, self._reads, strict=True):
            reads[part].update(name for name in names if name in self._makers)
        left_over = [
            s for s in steps if s not in groups and s in reads and s.type not in _NEVER_FUSED
        ]
        for step in left_over:
            sources = [makers[edge] for edge in step.bottoms if makers[edge] in turn]
            # If all that it reads is still written, no maker has taken it in.
            follows = not step.layer.macs and step.type not in _BEFORE_WHAT_THEY_JOIN
            if follows and sources and reads[step] - values:
                last = max(sources, key=turn.__getitem__)
                turn[step] = turn[last]
                _join(groups, step, last)
        # One node may also be many layers, as an unrolled Loop is. Only the last has its output.
        inner = {s for s in steps if s not in reads and s.forward_work().values}
        ran_in: dict[Step, Step] = {}
        for step in reversed(steps):
            later = (ran_in[readers[top]] for top in step.tops if readers.get(top) in ran_in)
            if reader := step if step in groups else next(later, None):
                ran_in[step] = reader
                if step.type not in _NEVER_FUSED and (step in reads or step in inner):
                    _join(groups, step, reader)

    def _rows(self, groups: dict[Part, list[Part]]) -> dict[Part, Row]:
        places: dict[Part, float] = {step: place for place, step in enumerate(self._plan.steps)}
        place = 0.0
        for part in self._parts:  # a node with no layer follows the layer before it
            place = max(place, places.get(part, 0))
            if part in groups:
                places.setdefault(part, place + 0.5)
        rows: dict[Part, Row] = {}
        for part in sorted(places, key=places.__getitem__):
            if part not in rows:
                group = sorted(groups.get(part, [part]), key=places.__getitem__)
                steps = [each for each in group if isinstance(each, Step)]
                others = [self._own[each] for each in group if isinstance(each, int)]
                rows |= dict.fromkeys(group, Row.of(steps) if steps else Row(*others[0]))
        return rows


def _join(groups: dict[Part, list[Part]], part: Part, other: Part) -> None:
    joining, group = groups.setdefault(part, [part]), groups.setdefault(other, [other])
    if joining is not group:
        group += joining
        groups.update(dict.fromkeys(joining, group))
