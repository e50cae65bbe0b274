"""What `report -by` says."""

from __future__ import annotations

from layertime.reports.document import ABSENT, Document, Table, Text, rate_text, remarks_of
from layertime.reports.pages.header import remarks_of_runs
from layertime.reports.pages.timing import engine_facts
from layertime.reports.pages.verdicts import run_mark
from layertime.reports.view import View
from layertime.results.grid import (
    BOTH,
    CONDITIONS,
    FORWARD,
    PER_WATT,
    UNFUSED,
    WORK,
    Entry,
    Grid,
    Panel,
    rates_of,
)
from layertime.results.result import UNKNOWN
from layertime.results.verdicts import why_no_verdict
from layertime.support.units import listing


def grid_document(grid: Grid, view: View) -> Document:
    blocks: list[Table | Text] = [_table(grid, panel) for panel in grid.panels]
    if lines := _stand_ins(grid) + _why_apart(grid) + _about_crowded(grid):
        blocks.append(Text(lines, headline=True))
    blocks += [_runs_table(grid)] if view.details else []
    facts = [("runs", str(len(grid.entries)) + "; -details lists them" * (not view.details))]
    for name in CONDITIONS:
        # One that varies is named in the rows or the columns.
        [value, *others] = {entry.facts[name] for entry in grid.entries}
        if name not in grid.by and not others and value not in ("", UNFUSED):
            facts.append((name, value))
    remarks = remarks_of([], grid.notes) + remarks_of_runs(grid.labels, grid.runs, [])
    return Document(f"Images/s by {listing(grid.by)}", facts, blocks, remarks)


def measure_text(panel: Panel) -> str:
    is_forward = panel.measure == FORWARD or not next(iter(panel.cells.values())).run.images_per_s
    unit = "images/s per watt" if panel.measure == PER_WATT else "images/s"
    return f"{'Forward' if is_forward else 'Forward + backward'}, {unit}"


def work_text(panel: Panel) -> str:
    def worded(name: str, text: str) -> str:
        return (
            f"{name} {text}" if name in ("batch", "phase") or text in (UNKNOWN, "mixed") else text
        )

    return ", ".join(worded(name, text) for name, text in panel.work.items())


def cell_text(grid: Grid, panel: Panel, entry: Entry) -> str:
    return rate_text(panel.value(entry)) + run_mark(why_no_verdict(entry.run, grid.runs))


def _table(grid: Grid, panel: Panel) -> Table:
    texts = {place: cell_text(grid, panel, entry) for place, entry in panel.cells.items()}
    rows = [[row, *(texts.get((row, x), ABSENT) for x in panel.columns)] for row in panel.rows]
    title = f"{measure_text(panel)}: {work_text(panel)}"
    return Table(title, [grid.by[0], *panel.columns], rows, wraps=True)


def _stand_ins(grid: Grid) -> list[str]:
    """A run goes by the engine that was asked for, which may have left layers to others."""
    names: dict[tuple[str, str], list[str]] = {}
    for entry in grid.entries:
        for _, ran in engine_facts(entry.run):
            names.setdefault((entry.facts["engine"], ran), []).append(entry.name)
    return [f"{engine} ({listing(own)}) ran {ran}." for (engine, ran), own in names.items()]


def _why_apart(grid: Grid) -> list[str]:
    def varies(name: str) -> bool:
        return any(
            len({panel.work.get(name) for panel in grid.panels if panel.measure == measure}) > 1
            for measure in (FORWARD, BOTH, PER_WATT)
        )

    names = list(filter(varies, WORK))
    return [f"Runs that differ in {listing(names)} have separate grids."] if names else []


def _about_crowded(grid: Grid) -> list[str]:
    lines = [
        f"{listing([entry.name for entry in cell], most=len(cell))} have the same "
        f"{listing(grid.by)}, so each has a row of its own, in that order."
        for panel in grid.panels
        for cell in panel.crowded
    ]
    return list(dict.fromkeys(lines))


def _runs_table(grid: Grid) -> Table:
    names = list(dict.fromkeys([*grid.by, "model", "batch"]))
    rows = [
        [x.name, *(x.facts[name] for name in names), *map(rate_text, rates_of(x.run).values())]
        for x in grid.entries
    ]
    headers = ["run", *names, "forward images/s", "images/s", "watts", "per watt"]
    return Table("The runs", headers, rows, range(1 + len(names)), drop_order=names[::-1])
