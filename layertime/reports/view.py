"""Which rows a table of layers shows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from layertime.reports.document import Text
from layertime.results.regrouping import summed_timing
from layertime.results.result import LayerResult
from layertime.support.units import plural

DEEP = 60  # more rows than this do not fit on a screen
Item = TypeVar("Item")


@dataclass(frozen=True)
class Row(Generic[Item]):
    name: str
    items: list[Item]
    is_rest: bool = False


class Traits(NamedTuple):
    """What a view needs to know of a row's item."""

    name: str
    shape: Hashable  # equal for the items that may be summed
    cost: float
    layers: int = 1  # more in a fused row


@dataclass(frozen=True)
class View:
    top: int | None = None  # only this many of the costliest rows, and one for the rest
    sums_alike: bool = False  # the layers of one shape make one row

    def rows(self, items: Sequence[Item], traits: Callable[[Item], Traits]) -> list[Row[Item]]:
        groups: dict[Hashable, list[Item]] = {}
        for index, item in enumerate(items):
            groups.setdefault(traits(item).shape if self.sums_alike else index, []).append(item)
        rows = [Row(_name(traits(group[0]).name, group), group) for group in groups.values()]
        if self.top is None:
            return rows
        rows.sort(key=lambda row: -sum(traits(item).cost for item in row.items))
        rest = [item for row in rows[self.top :] for item in row.items]
        count = sum(traits(item).layers for item in rest)
        others = [Row(plural(count, "other layer"), rest, is_rest=True)] if rest else []
        return rows[: self.top] + others

    def layers(self, layers: Sequence[LayerResult]) -> list[LayerResult]:
        """Each row as one layer. That of the rest has no type."""
        return [_summed(row) for row in self.rows(layers, traits_of)]

    def for_net(self, layers: int) -> View:
        """Only a deep net's layers are summed."""
        return replace(self, sums_alike=self.sums_alike and layers > DEEP)

    @property
    def legend(self) -> list[Text]:
        line = "×n sums the layers of one shape. For every row, pass -top all."
        return [Text([line])] if self.sums_alike else []


EVERY_ROW = View()


def traits_of(layer: LayerResult) -> Traits:
    return Traits(layer.name, shape_of(layer), layer.mean_ms, layer.layer_count)


def shape_of(layer: LayerResult) -> Hashable:
    """A log that states no shapes gives no reason to sum its layers."""
    if layer.shape is None:
        return layer.name
    return layer.type, layer.engine, *layer.shape, layer.flops, layer.geometry


def _name(first: str, group: Sequence[object]) -> str:
    return f"{first} (×{len(group)})" if len(group) > 1 else first


def _summed(row: Row[LayerResult]) -> LayerResult:
    layers = row.items
    if len(layers) == 1 and not row.is_rest:
        return layers[0]
    backwards = [layer.backward for layer in layers if layer.backward]
    forward = summed_timing([layer.forward for layer in layers])
    first = LayerResult(name="", type="", forward=forward) if row.is_rest else layers[0]
    backward = summed_timing(backwards) if backwards else None
    return replace(first, name=row.name, forward=forward, backward=backward)
