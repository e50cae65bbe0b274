"""Which rows a table of layers shows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from layertime.reports.document import Text
from layertime.results.explanation import PlannedLayer
from layertime.results.names import short_names
from layertime.results.regrouping import summed_timing
from layertime.results.result import LayerResult
from layertime.support.units import plural

DEEP = 40  # more rows than this do not fit on a screen
ROWS_ON_A_SCREEN = 20
TOP_LEVEL = "(top level)"
Item = TypeVar("Item")


@dataclass(frozen=True)
class Row(Generic[Item]):
    name: str
    items: list[Item]
    is_rest: bool = False
    modules_layers: int = 0  # how many layers it has, if it is a module of several

    def type_or(self, first_type: str) -> str:
        """What stands in the column of types."""
        if self.modules_layers:
            return plural(self.modules_layers, "layer")
        return "" if self.is_rest else first_type


class Traits(NamedTuple):
    """What a view needs to know of a row's item."""

    name: str
    shape: Hashable  # equal for the items that may be summed
    cost: float
    layers: int  # more than 1 in a fused row
    module: str


@dataclass(frozen=True)
class View:
    top: int | None = None  # only this many of the costliest rows, and one for the rest
    sums_alike: bool = False  # the layers of one shape make one row
    depth: int | None = None  # the layers of one module at this depth make one row
    details: bool = True  # also what a short report leaves out
    whole_names: bool = False  # Splits keep the names that Caffe gives them

    def rows(self, items: Sequence[Item], traits_of: Callable[[Item], Traits]) -> list[Row[Item]]:
        traits = list(map(traits_of, items))
        names = {} if self.whole_names else short_names([each.name for each in traits])
        groups: dict[Hashable, list[Item]] = {}
        for key, item in zip(self._keys(traits), items, strict=True):
            groups.setdefault(key, []).append(item)
        rows = []
        for key, group in groups.items():
            if self.depth:
                count = sum(traits_of(item).layers for item in group) if group[1:] else 0
                rows.append(Row(str(key), group, modules_layers=count))
            else:
                name, count_mark = traits_of(group[0]).name, f" (×{len(group)})" * (len(group) > 1)
                rows.append(Row(names.get(name, name) + count_mark, group))
        if self.top is None:
            return rows
        rows.sort(key=lambda row: -sum(traits_of(item).cost for item in row.items))
        rest = [item for row in rows[self.top :] for item in row.items]
        count = sum(traits_of(item).layers for item in rest)
        others = [Row(plural(count, "other layer"), rest, is_rest=True)] if rest else []
        return rows[: self.top] + others

    def _keys(self, traits: list[Traits]) -> Sequence[Hashable]:
        """Equal for the items of one row."""
        if not self.depth:
            return [each.shape for each in traits] if self.sums_alike else range(len(traits))
        paths = [each.module for each in traits]
        if not any(paths):  # a log, or an old result, whose names may be a module's
            paths = [each.name.strip("/").replace("/", ".") for each in traits]
        return [".".join(path.split(".")[: self.depth]) or TOP_LEVEL for path in paths]

    def layer_rows(self, layers: Sequence[LayerResult]) -> list[Row[LayerResult]]:
        return self.rows(layers, traits_of)

    def layers(self, layers: Sequence[LayerResult]) -> list[LayerResult]:
        """Each row as one layer. That of the rest has no type."""
        return list(map(summed, self.layer_rows(layers)))

    def for_net(self, layers: int) -> View:
        """Only a deep net's layers are summed and cut short unasked."""
        if self.sums_alike and (layers <= DEEP or self.depth):
            return replace(self, sums_alike=False, top=None)
        return self

    @property
    def legend(self) -> list[Text]:
        line = "×n sums layers of one shape. -top all shows every row, and -depth 1 the modules."
        return [Text([line])] if self.sums_alike else []


EVERY_ROW = View()


def traits_of(layer: LayerResult) -> Traits:
    return Traits(layer.name, shape_of(layer), layer.mean_ms, layer.layer_count, layer.module)


def shape_of(layer: LayerResult) -> Hashable:
    """A log that states no shapes gives no reason to sum its layers."""
    if layer.shape is None:
        return layer.name
    return layer.type, layer.engine, *layer.shape, layer.flops, layer.geometry


def summed(row: Row[LayerResult]) -> LayerResult:
    layers = row.items
    if len(layers) == 1 and not row.is_rest:
        return replace(layers[0], name=row.name)
    backwards = [layer.backward for layer in layers if layer.backward]
    forward = summed_timing([layer.forward for layer in layers])
    backward = summed_timing(backwards) if backwards else None
    first = LayerResult(name="", type=row.type_or(layers[0].type), forward=forward)
    if row.modules_layers:
        engines = {layer.engine for layer in layers}
        first.module, first.engine = row.name, engines.pop() if len(engines) == 1 else "mixed"
        first.shape = layers[-1].shape
    elif not row.is_rest:
        first = layers[0]
    return replace(first, name=row.name, forward=forward, backward=backward)


def planned_layers(layers: Sequence[PlannedLayer], view: View) -> list[PlannedLayer]:
    """An inspection's rows, each as one layer."""

    def traits(layer: PlannedLayer) -> Traits:
        shape = (layer.type, str(layer.shape), layer.parameters, layer.forward_macs)
        return Traits(layer.name, shape, layer.forward_macs, len(layer.members) or 1, layer.module)

    def whole(row: Row[PlannedLayer]) -> PlannedLayer:
        first, items, must_add_up = row.items[0], row.items, bool(view.depth or row.items[1:])
        return replace(
            items[-1],
            name=row.name,
            type=row.type_or(first.type),
            module=row.name if items[1:] else first.module,
            engine="" if items[1:] else first.engine,
            shape=None if row.is_rest else items[-1].shape,
            parameters=sum(x.parameters - x.shared_parameters * must_add_up for x in items),
            forward_macs=sum(layer.forward_macs for layer in items),
            data_gradient=any(layer.data_gradient for layer in items),
            parameter_gradient=any(layer.parameter_gradient for layer in items),
        )

    return list(map(whole, view.rows(layers, traits)))
