"""Sends a report to its destinations: files first, because a stream's reader may stall or leave."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from layertime.api.listeners import called_by
from layertime.cli import destinations, interrupts
from layertime.cli.destinations import (
    STANDARD_STREAM,
    Destination,
    destinations_from,
    refuse_losing_files,
    refuse_overwriting,
)
from layertime.errors import InputError, Interrupted, RunError
from layertime.reports import figure_names, kinds
from layertime.reports.document import Document, remarks_of
from layertime.reports.formats import csv_table, terminal
from layertime.reports.formats.terminal import for_terminal
from layertime.reports.kinds import wrong_results_in
from layertime.reports.view import DEEP, EVERY_ROW, View
from layertime.results.comparison import Comparison
from layertime.saved.json_form import Record, to_text
from layertime.support import files
from layertime.support.files import write_file
from layertime.support.progress import ProgressBar
from layertime.support.streams import STDERR, STDOUT


def tell(message: str) -> None:
    for line in message.split("\n"):
        STDERR.write_if_possible(for_terminal(line, STDERR.encoding) + "\n")


class Console:
    """Says each remark once, and shows a progress bar while it is used as a context."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._bar = ProgressBar()

    def __enter__(self) -> Console:
        interrupts.stop_if_asked()
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.clear()

    def remark(self, lines: Iterable[str]) -> None:
        self._bar.clear()
        for line in lines:
            if line not in self._said:
                self._said.add(line)
                tell(line.replace("\n", "\\n"))

    def progress(self, task: str, done: int, total: int) -> None:
        interrupts.stop_if_asked()
        self._bar.show(task, done, total)


ROWS_IN_A_COMMENT = 25  # of a pull request, for several runs of a deep net

RecordT = TypeVar("RecordT", bound=Record)
Render = Callable[[Destination], str | bytes]


class Output:
    """It is also the `Listener` of the function that a command calls."""

    is_command = True

    def __init__(
        self, flags: dict[str, Any], formats: Sequence[str], inputs: Sequence[str] = ()
    ) -> None:
        self.console = Console()
        self._destinations = destinations_from(flags, formats)
        self._top = _top_from(flags.get("top"))
        self._failures: list[Exception] = []
        self._unsaved: list[str] = []
        self._holds_measurement = False
        self.protect([*inputs, *flags["input_files"], *flags.get("plugin", ())])
        refuse_losing_files(self._destinations)
        streams = [destination.stream for destination in self._destinations if destination.stream]
        if len(streams) == len(self._destinations):  # with no file to write, a run would be in vain
            streams[0].check_open()

    def expect_runs(self, labels: Sequence[str]) -> None:
        """Refuses a figure of a run that a comparison will not have."""
        for destination in self._destinations:
            if destination.figure and ":" in destination.figure:
                figure_names.label_of(destination.figure, labels)

    def protect(self, inputs: Iterable[str]) -> None:
        refuse_overwriting(self._destinations, inputs)

    def progress(self, task: str, done: int, total: int) -> None:
        self.console.progress(task, done, total)

    def remark(self, warnings: Sequence[str], notes: Sequence[str]) -> None:
        self.console.remark(remarks_of(warnings, notes))

    @contextmanager
    def listening(self) -> Iterator[None]:
        with self.console, called_by(self):
            yield

    def formats(self) -> set[str]:
        return {destination.format for destination in self._destinations}

    def run(self, measure: Callable[[], RecordT]) -> RecordT:
        """Measure and report. After Ctrl-C or another signal, report what had finished."""
        self._holds_measurement = True
        try:
            with self.listening():
                record = measure()
        except Interrupted as stop:
            self._report(stop.partial)
            raise
        self.record(record)
        return record

    def record(self, record: Record, for_caffe: Record | None = None) -> None:
        """Report it, and then fail if it holds wrong results."""
        self._report(record, for_caffe)
        if wrong := wrong_results_in(record):
            raise RunError(wrong)

    def _report(self, record: Record, for_caffe: Record | None = None) -> None:
        """`for_caffe` takes the record's place in the format that holds a single run."""
        with self._saving():
            document = on_stdout = kinds.document_of(record, self._view(record, "table"))
            if self._top is None and STDOUT.is_terminal:
                on_stdout = kinds.document_of(record, View(sums_alike=True))

        def render(destination: Destination) -> str | bytes:
            shown = for_caffe if for_caffe and destination.format == "caffe" else record
            view = self._view(record, destination.format)
            return _render_record(shown, document.title, destination, view)

        self._send_report(document, render, on_stdout)

    def _view(self, record: Record, format: str) -> View:
        if self._top is not None:
            return View(self._top or None)
        runs = record.runs if format == "markdown" and isinstance(record, Comparison) else []
        if len(runs) > 2 and max(len(run.layers) for run in runs) > DEEP:
            return View(ROWS_IN_A_COMMENT, sums_alike=True)
        return EVERY_ROW

    def overview(
        self, document: Document, content: dict[str, Any], rows: Sequence[csv_table.Row]
    ) -> None:
        """For the commands whose output is not a record of timing."""

        def render(destination: Destination) -> str:
            if destination.format == "json":
                return to_text(content)
            if destination.format == "csv":
                return csv_table.render(rows)
            return kinds.render_document(document, destination.format)

        self._send_report(document, render, document)

    def prototxt(self, text: str) -> None:
        self._send(lambda destination: text)
        self._raise_failures()

    def _saving(self) -> AbstractContextManager[None]:
        """A signal waits for a new measurement's files. Any other report can be made again."""
        return interrupts.postponed() if self._holds_measurement else nullcontext()

    def _send_report(self, document: Document, render: Render, on_stdout: Document) -> None:
        def render_tables_too(destination: Destination) -> str | bytes:
            if destination.format != "table":
                return render(destination)
            if destination.stream is STDOUT:
                return _table_for_stdout(on_stdout)
            return terminal.render_with_remarks(document)

        self._send(render_tables_too)
        if any(isinstance(failure, InputError) for failure in self._failures):
            self._raise_failures()  # a format that cannot hold this report
        if not STDOUT.is_closed and all(d.stream is not STDOUT for d in self._destinations):
            self._use_idle_stdout(on_stdout)
        self.console.remark(document.remarks)
        for destination in self._destinations:
            if not destination.is_figure:
                self._warn_about_name(destination.path, destination.format)
        self._raise_failures()

    def _send(self, render: Render) -> None:
        with self._saving():
            for destination in self._destinations:
                if not destination.can_block:
                    self._write(destination, render)
        for destination in self._destinations:
            if destination.can_block:
                self._write(destination, render)

    def _write(self, destination: Destination, render: Render) -> None:
        """One destination's failure does not cost the others their report."""
        content: str | bytes = b""
        try:
            content = render(destination)
            if not self._holds_measurement:
                interrupts.stop_if_asked()
            _write_content(destination, content)
        except Exception as error:
            self._failures.append(error)
            if isinstance(content, str):
                self._unsaved.append(content)

    def _use_idle_stdout(self, document: Document) -> None:
        """It gets a report that could not be saved, so that the run is not lost; or the table."""
        try:
            if self._unsaved:
                STDOUT.write(self._unsaved[0], as_utf8=True)
            elif all(destination.path != STANDARD_STREAM for destination in self._destinations):
                STDOUT.write(_table_for_stdout(document))
        except RunError as error:
            self._failures.append(error)

    def _warn_about_name(self, path: str, written_format: str) -> None:
        if files.misleads(path, written_format):
            self.console.remark(
                [f"warning: the format for {path} is {written_format}, in spite of its name."]
            )

    def _raise_failures(self) -> None:
        if self._failures:
            for error in self._failures[:-1]:
                tell(f"error: {error}")
            raise self._failures[-1]


def _top_from(written: str | None) -> int | None:
    """0 stands for every row."""
    if written is None:
        return None
    if written == "all":
        return 0
    if not (written.isascii() and written.isdigit() and len(written) < 10 and int(written)):
        raise InputError(
            f"-top {written} is not a count of rows.", remedy="Give one such as 20, or all."
        )
    return int(written)


def _render_record(record: Record, title: str, destination: Destination, view: View) -> str | bytes:
    if not destination.is_figure:
        return kinds.render(record, destination.format, view=view)
    if not (names := list(kinds.named_plots(record))):
        raise RunError(f"Nothing was measured, so {destination.path} is not written.")
    name = destination.figure or destinations.named_by_file(destination.path, names)
    try:
        plot = kinds.plot_named(record, name)
    except InputError as error:  # as such, it would keep the table from being shown
        [problem] = error.problems
        cause = f"{destination.path} is not written. {problem.cause}"
        raise RunError(cause, remedy=problem.remedy) from None
    return plot.file(destination.format, title)


def _table_for_stdout(document: Document) -> str:
    return terminal.render(document, STDOUT.encoding, STDOUT.columns)


def _write_content(destination: Destination, content: str | bytes) -> None:
    if destination.stream is None:
        encoded = content.encode("utf-8", "replace") if isinstance(content, str) else content
        write_file(destination.path, encoded)
    elif isinstance(content, str):
        destination.stream.write(content, as_utf8=destination.format != "table")
    else:
        destination.stream.write_bytes(content)
