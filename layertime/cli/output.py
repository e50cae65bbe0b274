"""What a command shows and writes: remarks and progress while it works, and then its report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import TypeVar

from layertime.api.commands import presentation
from layertime.api.listeners import Listener
from layertime.api.overviews import Overview
from layertime.api.request import Request
from layertime.cli.destinations import (
    STANDARD_STREAM,
    Destination,
    destinations_from,
    named_by_file,
    refuse_overwriting,
)
from layertime.cli.parsing import Line
from layertime.errors import InputError, Interrupted, LayertimeError, RunError
from layertime.options.table import options_of
from layertime.reports import figure_names, kinds
from layertime.reports.document import Document, remarks_of
from layertime.reports.formats import csv_table, terminal
from layertime.reports.kinds import AnyResult
from layertime.results.displayable import Displayable
from layertime.saved.json_form import to_text
from layertime.support import files, interrupts
from layertime.support.files import write_file
from layertime.support.streams import STDERR, STDOUT

_THE_TABLE = Destination(STANDARD_STREAM, "table", STDOUT)

Report = AnyResult | Overview | str  # the last is a prototxt
ReportT = TypeVar("ReportT", bound=Report)


def tell(message: str) -> None:
    for line in message.split("\n"):
        STDERR.write_if_possible(terminal.for_terminal(line, STDERR.encoding) + "\n")


class Output(Listener):
    """Making one checks the destinations, so that a mistake there does not cost a run."""

    def __init__(self, line: Line) -> None:
        super().__init__()
        self._request = request = line.request
        self._destinations = destinations_from(request, line.formats, line.inputs)
        self._presentation = presentation(request)
        self._measures = "iterations" in options_of(request.command) and not request.saved
        self._said: set[str] = set()
        self._failure: LayertimeError | None = None

    def progress(self, task: str, done: int, total: int) -> None:
        interrupts.stop_if_asked()
        super().progress(task, done, total)

    def remark(self, warnings: Sequence[str], notes: Sequence[str] = ()) -> None:
        for line in remarks_of(warnings, notes):
            self.say(line)

    def say(self, line: str) -> None:
        """Each line only once: the report repeats what was known before the run."""
        if line not in self._said:
            self._said.add(line)
            self.bar.clear()
            tell(line.replace("\n", "\\n"))

    def fail(self, error: LayertimeError) -> None:
        self._failure = error

    def protect(self, inputs: Iterable[str]) -> None:
        refuse_overwriting(self._destinations, inputs)

    def expect_runs(self, labels: Sequence[str]) -> None:
        """Refuses a figure of a run that a comparison will not have."""
        for destination in self._destinations:
            if destination.figure and ":" in destination.figure:
                figure_names.label_of(destination.figure, labels)

    def run(self, command: Callable[[Request, Listener], ReportT]) -> ReportT:
        """Work and report. After Ctrl-C or another signal, report what had finished."""
        try:
            interrupts.stop_if_asked()
            report = command(self._request, self)
        except Interrupted as stop:
            self._write(stop.partial, stop.partial)
            raise
        finally:
            self.bar.clear()
        self.send(report)
        return report

    def send(self, report: Report, last_run: Report | None = None) -> None:
        """Write it, and then fail if the work did. `last_run` is for the format that holds one."""
        last_run = last_run or report
        if all(destination.format == "caffe" for destination in self._destinations):
            report = last_run
        self._write(report, last_run)
        if wrong := kinds.wrong_results_in(report):
            raise RunError(wrong)
        if self._failure:
            raise self._failure

    def _write(self, report: Report, last_run: Report) -> None:
        """Files go first, since a stream's reader may stall. One failure costs no other report."""
        if isinstance(report, Displayable):
            vars(report).update(self._presentation)
        failures: list[Exception] = []
        unsaved: list[bytes] = []
        with ExitStack() as patience:
            if self._measures:  # a signal waits for its files; any other report can be made again
                patience.enter_context(interrupts.postponed())
            self.bar.clear()
            for destination in sorted(self._destinations, key=lambda each: each.can_block):
                if destination.can_block:
                    patience.close()
                content = b""
                try:
                    shown = last_run if destination.format == "caffe" else report
                    content = render(shown, destination)
                    if not self._measures:
                        interrupts.stop_if_asked()
                    if destination.stream:
                        destination.stream.write_bytes(content)
                    else:
                        write_file(destination.path, content)
                except Exception as error:
                    failures.append(error)
                    if content and not destination.is_figure:
                        unsaved.append(content)
        # An InputError is a format that cannot hold this report.
        if not isinstance(report, str) and not any(isinstance(f, InputError) for f in failures):
            try:
                self._use_idle_stdout(report, unsaved)
            except RunError as error:
                failures.append(error)
            self._say_remarks(report)
        for failure in failures[:-1]:
            tell(f"error: {failure}")
        if failures:
            raise failures[-1]

    def _use_idle_stdout(self, report: Report, unsaved: Sequence[bytes]) -> None:
        """It gets a report that could not be saved, so that the run is not lost; or the table."""
        if STDOUT.is_closed or any(each.stream is STDOUT for each in self._destinations):
            return
        if unsaved:
            STDOUT.write_bytes(unsaved[0])
        elif all(destination.path != STANDARD_STREAM for destination in self._destinations):
            STDOUT.write_bytes(render(report, _THE_TABLE))

    def _say_remarks(self, report: AnyResult | Overview) -> None:
        page = report.document if isinstance(report, Overview) else kinds.document_of(report)
        for line in page.remarks:
            self.say(line)
        for each in self._destinations:
            if not each.is_figure and files.misleads(each.path, each.format):
                self.remark([f"the format for {each.path} is {each.format}, in spite of its name."])


def render(report: Report, destination: Destination) -> bytes:
    """A table on a stream, and anything on a terminal, is in its encoding. The rest is UTF-8."""
    if isinstance(report, str):
        text = report
    elif isinstance(report, Overview):
        text = _overview_text(report, destination)
    elif destination.is_figure:
        return _figure(report, destination)
    elif destination.format == "table":
        view = kinds.view_of(report, "table", destination.stream is STDOUT and STDOUT.is_terminal)
        text = _table(kinds.document_of(report, view), destination)
    else:
        text = kinds.render(
            report, destination.format, view=kinds.view_of(report, destination.format)
        )
    stream = destination.stream
    if stream and (stream.is_terminal or destination.format == "table"):
        return text.encode(stream.encoding, "backslashreplace")
    return text.encode("utf-8", "backslashreplace" if stream else "replace")


def _overview_text(overview: Overview, destination: Destination) -> str:
    if destination.format == "table":
        return _table(overview.document, destination)
    if destination.format == "json":
        return to_text(overview.content)
    if destination.format == "csv":
        return csv_table.render(overview.rows)
    return kinds.render_document(overview.document, destination.format)


def _table(document: Document, destination: Destination) -> str:
    if destination.stream is STDOUT:  # its remarks go to stderr
        return terminal.render(document, STDOUT.encoding, STDOUT.columns)
    return terminal.render_with_remarks(document)


def _figure(record: AnyResult, destination: Destination) -> bytes:
    if not (names := list(kinds.named_plots(record))):
        raise RunError(f"Nothing was measured, so {destination.path} is not written.")
    name = destination.figure or named_by_file(destination.path, names)
    try:
        plot = kinds.plot_named(record, name)
    except InputError as error:  # as such, it would keep the table from being shown
        [problem] = error.problems
        cause = f"{destination.path} is not written. {problem.cause}"
        raise RunError(cause, remedy=problem.remedy) from None
    return plot.file(destination.format, kinds.document_of(record).title)
