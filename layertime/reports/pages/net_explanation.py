"""What `explain` says about a whole net: where its FLOPs, parameters and time sit, and why."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace

from layertime.layers.inputs import Constant, Input
from layertime.reports.document import (
    ABSENT,
    Document,
    Table,
    Text,
    giga_rate_text,
    ms_text,
    ratio,
    remarks_of,
    share_text,
)
from layertime.reports.pages.header import facts_of, title_of
from layertime.reports.pages.limits import LIMIT_NAMES, break_even, percent
from layertime.reports.pages.timing import by_type, error_text
from layertime.reports.pages.verdicts import wrong_lines
from layertime.reports.view import View
from layertime.results.limits import judge
from layertime.results.matching import distinct
from layertime.results.result import LayerResult, Result
from layertime.support.units import listing, number_text

PLAIN_WORTH_SAYING = 0.1  # of the net's time
_INPUTS = (*Input.types, *Constant.types)
_COLUMNS = "compute and memory: the shares of a row's time that those two ceilings account for."


@dataclass(frozen=True)
class Group:
    """Some layers, and their shares of the net's time, FLOPs and parameters."""

    name: str
    layers: list[LayerResult]
    time: float
    flops: float
    parameters: float

    @property
    def intensity(self) -> float:
        return ratio(sum(x.flops for x in self.layers), sum(x.bytes for x in self.layers)) or 0


def group_of(name: str, layers: list[LayerResult], result: Result) -> Group:
    def share(amount: Callable[[LayerResult], float]) -> float:
        return ratio(sum(map(amount, layers)), sum(map(amount, result.layers))) or 0

    return Group(
        name,
        layers,
        time=share(lambda layer: layer.mean_ms),
        flops=share(lambda layer: layer.flops),
        parameters=share(lambda layer: layer.parameters - layer.shared_parameters),
    )


def type_groups(result: Result) -> list[Group]:
    groups = [group_of(name, layers, result) for name, layers in by_type(result).items()]
    return [group for group in groups if any(layer.engine != "none" for layer in group.layers)]


def net_document(result: Result, view: View) -> Document:
    assert result.ceilings is not None
    # These names are for -layer, so a Split's stays whole.
    view = replace(view, depth=None, whole_names=True)
    working = [replace(x, name=name) for name, x in _labelled(result) if x.engine != "none"]
    slowest = replace(view, top=view.top or len(working)).layer_rows(working)
    groups = type_groups(result)
    blocks: list[Table | Text] = [
        _table("type", groups, result),
        _table("slowest layers", [group_of(x.name, x.items, result) for x in slowest], result),
        Text([_COLUMNS + " -top all lists every layer." * any(row.is_rest for row in slowest)]),
        *error_text(result),
        Text(
            wrong_lines([result.settings.conv], [result]) + _findings(groups, result), headline=True
        ),
    ]
    remarks = remarks_of(result.warnings, result.notes)
    return Document(title_of(result), facts_of(result, view.details), blocks, remarks)


def _labelled(result: Result) -> list[tuple[str, LayerResult]]:
    """Each layer under the name that -layer takes, which numbers repeats."""
    return list(zip(distinct([x.name for x in result.layers]), result.layers, strict=True))


def _table(header: str, groups: list[Group], result: Result) -> Table:
    causes = ["compute", "memory"]
    if judge(result.layers, result).shares["launch"]:
        causes.append("launch")
    rows = []
    for group in groups:
        ms, judgement = sum(layer.mean_ms for layer in group.layers), judge(group.layers, result)
        limit = LIMIT_NAMES.get(judgement.limit or "", "none shown")
        rows.append(
            [
                group.name,
                ms_text(ms),
                *(share_text(share, 1) for share in (group.time, group.flops, group.parameters)),
                number_text(group.intensity) if group.intensity else ABSENT,
                giga_rate_text(sum(layer.flops for layer in group.layers), ms),
                *(share_text(judgement.shares[cause] or None) for cause in causes),
                limit if any(layer.bytes for layer in group.layers) else ABSENT,
            ]
        )
    headers = [header, "ms", "time", "FLOPs", "parameters", "FLOPs a byte", "GFLOP/s"]
    headers += [*causes, "limit"]
    drop_order = ("FLOPs a byte", "GFLOP/s", "parameters", "ms")
    return Table("", headers, rows, (0, len(headers) - 1), drop_order=drop_order)


def _findings(groups: list[Group], result: Result) -> list[str]:
    if not groups:
        views = " and views of them" if any(x.type not in _INPUTS for x in result.layers) else ""
        return [f"The net has only inputs{views}, so there is nothing to explain."]
    busiest = max(groups, key=lambda group: group.flops)
    heaviest = max(groups, key=lambda group: group.parameters)
    lines, told = [], []
    if busiest.flops:
        told.append(busiest)
        lines.append(
            f"{busiest.name} has {percent(busiest.flops)} of the FLOPs and takes "
            f"{percent(busiest.time)} of the time. It does {number_text(busiest.intensity)} FLOPs "
            f"a byte where this device breaks even at {break_even(result, busiest.layers)}. "
            + _limit_of(busiest, result)
        )
    if heaviest.parameters:
        told.append(heaviest)
        lines.append(_about_parameters(heaviest, busiest, result))
    if others := [group for group in groups if group not in told]:
        rest = group_of("", [layer for group in others for layer in group.layers], result)
        lines.append(
            f"{percent(rest.time).capitalize()} of the time goes to "
            f"{listing([group.name for group in others])}, for {percent(rest.flops)} of the FLOPs. "
            + _limit_of(rest, result)
        )
    plain = group_of("", [layer for layer in result.layers if layer.engine == "plain"], result)
    if plain.time >= PLAIN_WORTH_SAYING:
        times = {name: x.mean_ms for name, x in _labelled(result) if x.engine == "plain"}
        slowest = shlex.quote(max(times, key=times.__getitem__))
        lines.append(
            f"Plain versions, which are not tuned, take {percent(plain.time)} of the time. "
            f"For the slowest, see -layer {slowest}."
        )
    return lines


def _limit_of(group: Group, result: Result) -> str:
    judgement = judge(group.layers, result)
    if judgement.limit:
        share = percent(judgement.shares[judgement.limit])
        return (
            f"The limit is {LIMIT_NAMES[judgement.limit]}, which accounts for {share} of that time."
        )
    if uncounted := [x for x in group.layers if x.flops and x.executed_flops is None]:
        engines = listing(list(dict.fromkeys(layer.engine for layer in uncounted)))
        return f"No limit can be shown for that time: the arithmetic of {engines} is not counted."
    largest = percent(max(judgement.shares.values()))
    return f"No one limit explains that time: the largest accounts for {largest}."


def _about_parameters(heaviest: Group, busiest: Group, result: Result) -> str:
    uses = _uses(heaviest)
    busiest_uses = [] if heaviest is busiest else _uses(busiest)
    reuse = ""
    if uses:
        batch = result.net.batch or 0
        per_image = batch and all(count % batch == 0 for count in uses + busiest_uses)
        divisor, unit = (batch, "for an image") if per_image else (1, "for the batch")
        reuse = f": forward uses each of its weights {_times(uses, divisor)} {unit}"
        if busiest_uses:
            reuse += f", and each of {busiest.name}'s {_times(busiest_uses, divisor)}"
    if heaviest is busiest and busiest.flops:
        return f"It also has {percent(heaviest.parameters)} of the parameters{reuse}."
    conjunction = "but" if heaviest.flops < heaviest.parameters / 2 else "and"
    return (
        f"{heaviest.name} has {percent(heaviest.parameters)} of the parameters {conjunction} "
        f"{percent(heaviest.flops)} of the FLOPs{reuse}. It takes {percent(heaviest.time)} of the "
        f"time. {_limit_of(heaviest, result)}"
    )


def _uses(group: Group) -> list[int]:
    """The distinct counts, most first. Empty if layers share weights, whose uses would add up."""
    if any(layer.shared_parameters for layer in group.layers):
        return []
    return sorted({count for layer in group.layers for count in layer.weight_uses}, reverse=True)


def _times(uses: list[int], divisor: int) -> str:
    most, least = uses[0] // divisor, uses[-1] // divisor
    if len(uses) == 1:
        return "once" if most == 1 else f"{most:,} times"
    return f"{most:,} or {least:,} times" if len(uses) == 2 else f"{least:,} to {most:,} times"
