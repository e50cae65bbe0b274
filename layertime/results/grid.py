"""Saved runs as grids of images/s, in which only runs of the same work stand side by side."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import TypeVar

from layertime.options.engines import DEFAULT_ENGINE
from layertime.results.comparison import Comparison, RivalComparison
from layertime.results.displayable import Displayable
from layertime.results.matching import GRADIENTS, recounted, same_gradients
from layertime.results.result import UNKNOWN, Result
from layertime.support.units import plural, shape_text

AXES = ("device", "engine", "runtime", "precision", "model", "batch", "label")
WORK = ("model", "batch", "precision", "phase", "gradients")  # what is computed
CONDITIONS = ("device", "engine", "threads", "layout", "launch", "fusion")  # where, and how
# The figures that get a grid, as CSV and JSON name them.
FORWARD, BOTH, PER_WATT = "forward_images_per_s", "images_per_s", "images_per_s_per_watt"
UNFUSED = "unfused"  # which goes without saying
UNMARKED = ("", UNFUSED, "nchw")  # a row or a column names only what departs from these
GRID_FORMAT = "layertime-grid"
Item = TypeVar("Item")


@dataclass(eq=False)
class Entry:
    name: str  # its file's, and which of that file's runs it is
    file: str  # empty if it came from Python
    run: Result
    facts: dict[str, str] = field(default_factory=dict)  # AXES, WORK and CONDITIONS; see `Grid`
    net_names: set[str] = field(default_factory=set)  # under which its net was timed, in any run


Names = dict[Entry, str]  # of the runs' rows or columns, in the order of those


@dataclass
class Panel:
    """One grid, of one figure."""

    measure: str
    work: dict[str, str]  # what all its runs share
    cells: dict[tuple[str, str], Entry]  # by row and column, in the order of the rows
    columns: list[str]
    crowded: list[list[Entry]]  # runs that belong in one cell, and got a row each

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(row for row, _ in self.cells))

    def value(self, entry: Entry) -> float:
        return rates_of(entry.run)[self.measure] or 0

    def part(self, measure: str, work: dict[str, str], entries: Sequence[Entry]) -> Panel:
        """Each run keeps its place, so that a row means the same in every grid of one work."""
        cells = {place: entry for place, entry in self.cells.items() if entry in entries}
        columns = [x for x in self.columns if any(column == x for _, column in cells)]
        return Panel(measure, work, cells, columns, self.crowded)


def rates_of(run: Result) -> dict[str, float | None]:
    energy = run.energy
    return {
        FORWARD: run.forward_images_per_s,
        BOTH: run.images_per_s,
        "watts": energy.watts if energy else None,
        PER_WATT: energy.images_per_s_per_watt if energy else None,
    }


@dataclass(kw_only=True, repr=False)
class Grid(Displayable):
    by: tuple[str, str]  # of AXES: the rows', and the columns'
    entries: list[Entry]
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        runs = self.runs
        for entry in self.entries:
            entry.run = recounted(entry.run, runs)
            entry.facts, entry.net_names = _facts(entry), _net_names(entry, self.entries)
            if not entry.run.net.batch:
                self.notes.append(f"{entry.name} is left out: its batch can't be told.")
        # A log says less than a result, so it is judged against one, and not the other way round.
        by_detail = sorted(self.entries, key=lambda x: (not x.run.ceilings, not _has_a_name(x)))
        models = _classes(by_detail, _same_model)
        for model in models:
            self._fill_in(model)
            name, *aliases = dict.fromkeys(x.run.net.name for x in model if _has_a_name(x)) or [""]
            self.notes += [f"{x} has the layers of {name}, and goes by that name." for x in aliases]
            for alike in _sharing(model, ["gradients", "phase"]):
                _name_gradients(alike)
        for namesakes in _groups(models, lambda model: model[0].facts["model"]):
            _name_models(namesakes)

    @property
    def labels(self) -> list[str]:
        return [entry.name for entry in self.entries]

    @property
    def runs(self) -> list[Result]:
        return [entry.run for entry in self.entries]

    @cached_property
    def panels(self) -> list[Panel]:
        """Those of one work follow each other. Forward does not depend on the gradients."""
        shared = [name for name in WORK if name not in (*self.by, "gradients")]
        panels, places = [], self._places()
        for same in _sharing(self.entries, shared):
            whole = _panel([x for x in same if any(rates_of(x.run).values())], *places)
            for measure in (FORWARD, BOTH, PER_WATT):
                names = shared if measure == FORWARD else [*shared, "gradients"]
                for entries in _sharing([x for x in same if rates_of(x.run)[measure]], names):
                    work = {name: entries[0].facts[name] for name in names}
                    panels.append(whole.part(measure, work, entries))
        return panels

    def _fill_in(self, model: Sequence[Entry]) -> None:
        """As in a comparison, what a log does not say is no difference, if the others agree."""
        for name in (name for name in ("precision", "phase") if name not in self.by):
            known = {entry.facts[name] for entry in model} - {UNKNOWN}
            for entry in model if len(known) == 1 else ():
                if entry.facts[name] == UNKNOWN:
                    [entry.facts[name]] = known
                    self.notes.append(
                        f"{entry.name} does not state its {name}, and stands with the runs in "
                        f"{entry.facts[name]}."
                    )

    def _places(self) -> tuple[Names, Names]:
        """Each run's row and column. They also name any other condition that varies."""
        entries = self.entries
        marks: list[list[str]] = [[], []]  # of the rows, and of the columns
        for name in CONDITIONS:
            if name not in self.by and len({entry.facts[name] for entry in entries} - {""}) > 1:
                row, column = (_decides(axis, name, entries) for axis in self.by)
                if name == "engine" and "runtime" in self.by:
                    row, column = (axis == "runtime" for axis in self.by)
                marks[column and not row].append(name)

        def place(entry: Entry, axis: str, names: Sequence[str]) -> str:
            own, said = entry.facts[axis], [f" {entry.facts[each]}" for each in self.by]
            texts = (entry.facts[name] for name in names)
            new = (x for x in texts if not any(text.endswith(f" {x}") for text in said))
            more = [x for x in new if x not in UNMARKED]
            return f"{own} ({', '.join(more)})" if more else own

        rows, columns = (
            {entry: place(entry, axis, names) for entry in _ordered(entries, axis)}
            for axis, names in zip(self.by, marks, strict=True)
        )
        return rows, columns


def _panel(entries: list[Entry], rows: Names, columns: Names) -> Panel:
    """Of all the runs of one work, whichever figures they have."""
    cells, crowded = {}, []
    for row in _groups([entry for entry in rows if entry in entries], rows.get):
        stacks = _groups(row, columns.get)
        crowded += [stack for stack in stacks if stack[1:]]
        for count, line in enumerate(zip_longest(*stacks), 1):
            for entry in filter(None, line):
                cells[rows[entry] + f", run {count}" * (count > 1), columns[entry]] = entry
    headers = list(dict.fromkeys(columns[entry] for entry in columns if entry in entries))
    return Panel(FORWARD, {}, cells, headers, crowded)


def _facts(entry: Entry) -> dict[str, str]:
    run, settings, machine = entry.run, entry.run.settings, entry.run.machine
    engine, threads = settings.conv, machine.get("threads")
    if machine.get("cudnn") and engine == "cudnn":
        engine += f" {machine['cudnn']}"
    elif machine.get("cudnn") and any(layer.engine == "cudnn" for layer in run.layers):
        engine += f" with cudnn {machine['cudnn']}"
    width = f", width {settings.width:g}" * (settings.width != 1)
    return {
        "device": str(machine.get("name") or entry.file or entry.name),
        "engine": engine,
        "runtime": settings.runtime,
        "precision": settings.precision,
        "model": run.net.name + " (partial net)" * bool(run.net.skipped) + width,
        "batch": str(run.net.batch or UNKNOWN),
        "label": run.label or entry.name,
        "phase": settings.phase,
        "gradients": GRADIENTS.get(settings.gradients, settings.gradients),
        "threads": plural(threads, "thread") if isinstance(threads, int) else "",
        "layout": settings.layout or "",
        "launch": settings.launch or "",
        "fusion": "fused" if settings.fuse else UNFUSED,
    }


def _has_a_name(entry: Entry) -> bool:
    """A log's net gets the name of the file if it has none."""
    return entry.run.net.name != entry.file.rpartition("/")[2]


def _net_names(entry: Entry, entries: Sequence[Entry]) -> set[str]:
    """A name may be only a file's. Equal digests mean equal layers and shapes, whatever it is."""
    digest = entry.run.net.digest
    twins = [x for x in entries if x is entry or (digest and x.run.net.digest == digest)]
    return {x.run.net.name for x in twins if _has_a_name(x)}


def _input_text(run: Result) -> str:
    shape = run.layers[0].shape or ()
    return f"input {shape_text([n for axis, n in enumerate(shape) if axis != run.net.batch_axis])}"


def _pair(a: Entry, b: Entry) -> RivalComparison:
    return Comparison(labels=["", ""], runs=[a.run, b.run]).comparisons[0]


def _same_model(entry: Entry, others: Sequence[Entry]) -> bool:
    """As `compare` judges it, against the likest of them, since each runtime has its own rows."""
    net, settings = entry.run.net, entry.run.settings
    names = {name for each in others for name in each.net_names}
    if names and entry.net_names and names.isdisjoint(entry.net_names):
        return False
    other = max(
        others,
        key=lambda x: (
            bool(net.digest) and x.run.net.digest == net.digest,
            bool(x.run.ceilings) and x.run.settings.runtime == settings.runtime,
        ),
    )
    if entry.run.ceilings and other.run.settings.width != settings.width:  # a log has no width
        return False
    pair = _pair(other, entry)
    return not pair.nets_differ and pair.scope != "none"


def _name_models(namesakes: Sequence[list[Entry]]) -> None:
    """Different nets of one name are told apart by their inputs, or else by a file.

    But it is no news that a net's TEST phase has other layers than its TRAIN phase.
    """
    phases = [phase for model in namesakes for phase in {x.facts["phase"] for x in model}]
    inputs = [_input_text(model[0].run) for model in namesakes]
    for model, text in zip(namesakes, inputs, strict=True):
        name = model[0].facts["model"]
        if len(set(phases)) < len(phases):
            name += f" ({text})" if inputs.count(text) == 1 else f" (as in {model[0].name})"
        for entry in model:
            entry.facts["model"] = name


def _name_gradients(entries: Sequence[Entry]) -> None:
    """Of one model in one mode, whose layers may yet be frozen differently, or who knows how."""

    def is_alike(entry: Entry, others: Sequence[Entry]) -> bool:
        return same_gradients(entry.run, others[0].run) and _pair(others[0], entry).scope == "both"

    kinds = _classes(entries, is_alike)
    for kind in kinds:
        if kinds[1:] or kind[0].run.settings.gradients == UNKNOWN:
            for entry in kind:
                entry.facts["gradients"] += f" as in {kind[0].name}"


def _classes(
    entries: Iterable[Entry], belongs: Callable[[Entry, Sequence[Entry]], bool]
) -> list[list[Entry]]:
    """A run that would fit into several, as a log that says little may, joins none."""
    classes: list[list[Entry]] = []
    for entry in entries:
        fitting = [others for others in classes if belongs(entry, others)]
        if len(fitting) == 1:
            fitting[0].append(entry)
        else:
            classes.append([entry])
    return classes


def _groups(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _sharing(entries: Iterable[Entry], names: Sequence[str]) -> list[list[Entry]]:
    return _groups(entries, lambda entry: tuple(entry.facts[name] for name in names))


def _decides(axis: str, name: str, entries: Sequence[Entry]) -> bool:
    stating = [entry for entry in entries if entry.facts[name]]
    return len(_sharing(stating, [axis])) == len(_sharing(stating, [axis, name]))


def _ordered(entries: Sequence[Entry], axis: str) -> list[Entry]:
    """As the files were given. But batches and versions rise, after the default engine."""

    def key(entry: Entry) -> tuple[bool, str]:
        text = entry.facts[axis]
        return text != DEFAULT_ENGINE, re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)

    return sorted(entries, key=key) if axis in ("batch", "engine") else list(entries)
