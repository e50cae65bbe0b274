"""Opens and saves results."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Sequence
from copy import copy
from typing import Any

from layertime.errors import InputError, Place
from layertime.errors.places import shown_name
from layertime.options.records import batch_axis_of
from layertime.readers.files import check_nothing_lost, read_bytes
from layertime.results.comparison import Comparison
from layertime.results.explanation import Explanation
from layertime.results.grid import GRID_FORMAT, Entry, Grid
from layertime.results.matching import distinct
from layertime.results.result import Result
from layertime.results.sweep import Sweep
from layertime.saved.caffe_log import SIGNS, Log, read_log
from layertime.saved.caffe_log.facts import Stated
from layertime.saved.json_form import (
    FORMATS,
    VERSION,
    DamageError,
    Record,
    decode,
    from_json,
    to_json,
    to_text,
)
from layertime.saved.overwriting import check_replaceable
from layertime.support import arguments
from layertime.support.files import misleads, write_file
from layertime.support.text import text_of
from layertime.support.units import listing

MAX_FILE_BYTES = 2**29
_JSON_START = re.compile(r'\s*\{(?!"log":)')  # but not Docker's records of a log's lines
_REMEDY = "Give a file saved with -format json, or a log of `caffe time`."
_NEITHER = "is neither a layertime result nor a Caffe log"


def save_result(result: Record, path: str | os.PathLike[str]) -> None:
    """Write a result as JSON. It replaces only an old report, and only once it is complete."""
    if type(result) not in FORMATS:
        wanted = "a Result, or what explain, compare or sweep has returned"
        raise arguments.wrong_type("result", wanted, result)
    file = arguments.path("path", path)
    check_replaceable(file)
    try:
        text = to_text(to_json(result))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"This result cannot be saved as JSON: {error}.",
            remedy="Put only strings and finite Python numbers into it.",
        ) from None
    write_file(file, text.encode())
    if misleads(file, "json"):
        warnings.warn(
            f"{file} now holds JSON, in spite of its name. For another format, save as .json "
            "and run `layertime report` on that.",
            stacklevel=2,
        )


def load_result(path: str | os.PathLike[str]) -> Result:
    """Open a result saved as JSON, or a log of `caffe time`."""
    record = load_record(arguments.path("path", path))
    if not isinstance(record, Result):
        raise InputError(
            f"{path} holds a {FORMATS[type(record)]}.",
            remedy="Open it with `layertime report`, or in Python with layertime.report.",
        )
    return record


def load_comparison(
    saved: Sequence[str | Record],
    batch: int | None = None,
    every_run: bool = False,
    for_gate: bool = False,
    batch_axis: int | str | None = None,
) -> Comparison:
    """Saved runs as rivals of the first. A saved comparison brings all of its runs.

    `for_gate` refuses a log in which an older run would stand in for the newest.
    """
    labels, runs, notes = [], [], []
    files = [file for file in saved if isinstance(file, str)]
    contents = _read_all(files, batch, batch_axis)
    for file in saved:
        if isinstance(file, Result):
            labels.append(file.label or file.net.name)
            runs.append(file)
            continue
        if not isinstance(file, str):
            cause = f"A {FORMATS[type(file)]} cannot be one of several runs."
            raise InputError(cause, remedy="Give its runs, or ask for a grid.")
        label, content = shown_name(file, among=files), contents[file]
        if isinstance(content, Log) and len(content.finished) > 1 and len(saved) == 1:
            raise InputError(
                f"{file} holds several runs, but `compare` takes only a log's last.",
                remedy="Give a second file, or compare its runs with `layertime report`.",
            )
        if for_gate and isinstance(content, Log) and content.ends_unfinished:
            raise InputError(
                f"-fail-if-slower cannot judge {file}, because its last run did not finish.",
                remedy="Time the net again, or cut that run out of the log.",
            )
        record = _record_of(content, every_run)
        if isinstance(record, Comparison) and len(saved) == 1:
            return record
        if isinstance(record, Comparison):
            labels += [f"{label}: {name}" for name in record.labels]
            runs += record.runs
            notes += [f"{label}: {note}" for note in record.notes]
        elif isinstance(record, Result):
            labels.append(record.label or label)
            runs.append(record)
        else:
            raise InputError(
                f"{file} holds a {FORMATS[type(record)]}.",
                remedy="Open it alone with `report`, or add -by to that for a grid.",
            )
    if len(runs) < 2 and not files:
        raise InputError("There is only one result.", remedy="Give a second to compare it with.")
    if len(runs) < 2:
        raise InputError(
            f"{files[0]} holds one run.", remedy="Give a second file to compare it with."
        )
    return Comparison(labels=distinct(labels), runs=runs, notes=notes)


def load_grid(
    saved: Sequence[str | Record], by: tuple[str, str], batch: int | None, batch_axis: object
) -> Grid:
    """Every run of every file. A file that is named twice counts once."""
    files = list({os.path.realpath(file): file for file in saved if isinstance(file, str)}.values())
    contents = _read_all(files, batch, batch_axis)
    sources = [(shown_name(file, files), _record_of(contents[file], True)) for file in files]
    sources += [("", record) for record in saved if not isinstance(record, str)]
    entries, notes = [], []
    for file, record in sources:
        if isinstance(record, Explanation):
            cause = f"{file or 'An explanation'} times one layer, so it has no images/s."
            raise InputError(cause, remedy="Leave it out, or time the whole net.")
        if isinstance(record, Comparison):
            names = record.labels
            notes += [": ".join(filter(None, [file, note])) for note in record.notes]
        else:
            names = record.run_labels() if isinstance(record, Sweep) else [""]
        for name, run in zip(
            names, [record] if isinstance(record, Result) else record.runs, strict=False
        ):
            name = ": ".join(filter(None, [file, name])) or run.label or run.net.name
            entries.append(Entry(name, file, run))
    for entry, name in zip(entries, distinct([x.name for x in entries]), strict=True):
        entry.name = name
    if not (grid := Grid(by=by, entries=entries, notes=notes)).panels:
        raise InputError(
            f"No run in {listing([file or 'the result' for file, _ in sources])} has an images/s.",
            remedy="Time the net again, with -batch-axis if its batch can't be told.",
        )
    return grid


def load_record(file: str, batch: int | None = None) -> Record:
    """Whatever a file holds. `batch` is for a Caffe log that does not show its own.

    A log of several runs gives its last.
    """
    return _record_of(_read_all([file], batch, None)[file], every_run=False)


def load_every_and_last(
    file: str | Record, batch: int | None, batch_axis: int | str | None
) -> tuple[Record, Record]:
    """A log of several runs as a comparison, and its last run. Any other file's record, twice."""
    contents = _read_all([file] if isinstance(file, str) else [], batch, batch_axis)
    content = contents[file] if isinstance(file, str) else copy(file)
    return _record_of(content, every_run=True), _record_of(content, every_run=False)


def _record_of(content: Record | Log, every_run: bool) -> Record:
    if not isinstance(content, Log):
        return content
    if not every_run or len(content.finished) == 1:
        return content.last()
    labels = [f"run {number}" for number in content.finished]
    return Comparison(labels=labels, runs=list(content.finished.values()), notes=content.notes)


def _read_all(
    files: Sequence[str], batch: int | None, batch_axis: object
) -> dict[str, Record | Log]:
    """A run's own batch stands, so `batch` is refused unless some log's run has got it."""
    arguments.optional_count("-batch", batch, 1)
    stated = Stated(batch, batch_axis_of(batch_axis))
    contents = {file: _read(file, stated) for file in dict.fromkeys(files)}
    logs = [content for content in contents.values() if isinstance(content, Log)]
    if batch and all(run.net.batch != batch for log in logs for run in log.finished.values()):
        raise InputError(
            f"-batch {batch} has no effect: it is for a Caffe log that does not show its own.",
            remedy="Leave it out, or time the model at that batch.",
        )
    if stated.axis is not None and not logs:
        raise InputError(
            f"-batch-axis {stated.axis} has no effect: a saved result keeps its own batch.",
            remedy="Leave it out, or time the model with it.",
        )
    return contents


def _read(file: str, stated: Stated) -> Record | Log:
    try:
        raw = read_bytes(file, MAX_FILE_BYTES)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}.", remedy=_REMEDY) from None
    if len(raw) > MAX_FILE_BYTES:
        raise InputError(f"{file}: larger than any result.", remedy=_REMEDY)
    text = text_of(raw)
    check_nothing_lost(raw, text, SIGNS, file, "Save each run as its own file, in UTF-8.")
    may_be_a_log = not (_JSON_START.match(text) and '"format"' in text)
    if may_be_a_log and (log := read_log(text, file, stated)):
        return log
    if not text.lstrip().startswith("{"):
        raise InputError(f"{file} {_NEITHER if text.strip() else 'is empty'}.", remedy=_REMEDY)
    content = _parse(text, file)
    kind = next((kind for kind, name in FORMATS.items() if name == content.get("format")), None)
    if content.get("format") == GRID_FORMAT:
        raise InputError(
            f"{file} holds a grid, but not its runs.", remedy="Give their files instead."
        )
    if kind is None:
        raise InputError(f"{file} is JSON, but not a layertime result.", remedy=_REMEDY)
    try:
        if (version := decode(int, content.get("version"), "version")) > VERSION:
            raise InputError(
                f"{file} has format version {version}, newer than this layertime reads "
                f"({VERSION}).",
                remedy="Upgrade layertime.",
            )
        if version < 1:
            raise DamageError("version should be at least 1")
        return from_json(kind, content)
    except DamageError as damage:
        raise InputError(f"{file} is damaged: {damage}.", remedy="Save the result again.") from None


def _parse(text: str, file: str) -> dict[str, Any]:
    def refuse(constant: str) -> None:
        raise ValueError(f"it holds {constant}")

    try:
        content: dict[str, Any] = json.loads(text, parse_constant=refuse)
    except json.JSONDecodeError as error:
        cut = not text.rstrip().endswith("}") or error.pos >= len(text.rstrip())
        cause = "is truncated" if cut else f"is damaged: {error.msg}"
        place = Place(file, error.lineno, error.colno)
        raise InputError(f"this JSON {cause}.", place, remedy="Save the result again.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is damaged: {error}.", remedy="Save the result again.") from None
    return content
