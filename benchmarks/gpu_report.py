"""All that can be learned from a card in nine minutes, the most important first.

    make gpu-report

It runs from the checkout, with nothing installed but NumPy, CuPy, click, psutil, tabulate and
threadpoolctl. Each part has a process of its own, and the report is saved again as each one ends.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from gpu_parts import SKIPPED_STATUS, Part, device_part, parts_for, targets  # noqa: E402

from layertime.errors.places import anonymous  # noqa: E402

GRACE_S = 4  # for a part that is stopped to save what it has, and again for it to die
FREE_TEXT = ("warnings", "notes", "problems", "why_eager")  # what may quote a library's message
PASSED, FAILED, SKIPPED, NOT_REACHED = "passed", "failed", "skipped", "not reached"
STOPPED, INTERRUPTED = "stopped", "interrupted"


@dataclass
class Outcome:
    status: str
    detail: str = ""
    seconds: float = 0
    result: Any = None  # the JSON that the part wrote
    log: str = ""


def run_part(part: Part, limit_s: float) -> Outcome:
    """In a scratch folder, so that nothing enters the report before its names are taken out."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        start = time.monotonic()
        process = subprocess.Popen(
            [sys.executable, *part.words, "result.json"],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status: int | str = process.wait(limit_s)
        except subprocess.TimeoutExpired:
            status = f"{STOPPED} after {limit_s:.0f} s"
        except KeyboardInterrupt:  # its log may be just what someone who stops a hang needs
            status = INTERRUPTED
        finally:
            stop(process)
        output.seek(0)
        log = without_names(output.read().decode(errors="replace"))
        outcome = Outcome(*judged(status, log), time.monotonic() - start, log=log)
        with contextlib.suppress(OSError, ValueError):
            outcome.result = scrubbed(json.loads(Path(folder, "result.json").read_bytes()))
    if outcome.status == PASSED and outcome.result is not None:
        outcome.detail = part.headline(outcome.result)
    return outcome


def stop(process: subprocess.Popen[bytes]) -> None:
    """With all that it has started. It gets Ctrl-C first."""
    if sys.platform == "win32":
        process.kill()
        return
    for how in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, how)
            process.wait(GRACE_S)


def judged(status: int | str, log: str) -> tuple[str, str]:
    """`status` is that of the process, or why we ended it."""
    if isinstance(status, str):
        return FAILED, status
    if status < 0:
        return FAILED, f"crashed: {signal.strsignal(-status)}"
    lines = log.strip().splitlines() or [f"exit status {status}"]
    last_word = next((line for line in lines if line.startswith("error:")), lines[-1])
    return {0: (PASSED, ""), SKIPPED_STATUS: (SKIPPED, last_word)}.get(status, (FAILED, last_word))


def without_names(text: str) -> str:
    for folder in sorted({str(ROOT), sys.prefix, tempfile.gettempdir()}, key=len, reverse=True):
        text = text.replace(folder + os.sep, f"{os.sep}folder{os.sep}")  # it may hold spaces
    return anonymous(text)


def scrubbed(content: Any, is_text: bool = False) -> Any:
    """Only free text: a user may be called gpu, or data."""
    if isinstance(content, dict):
        return {key: scrubbed(value, key in FREE_TEXT) for key, value in content.items()}
    if isinstance(content, list):
        return [scrubbed(item, is_text) for item in content]
    return without_names(content) if is_text and isinstance(content, str) else content


class Report:
    def __init__(self, name: str) -> None:
        """An earlier report of that name stays, and this one gets a number."""
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        free = next(n for n in names if not (os.path.lexists(n) or os.path.lexists(f"{n}.zip")))
        self.folder, self.archive = Path(free), Path(f"{free}.zip")
        self.folder.mkdir(parents=True)
        self.outcomes: dict[str, Outcome] = {}

    def expect(self, parts: list[Part]) -> None:
        for part in parts:
            self.outcomes[part.name] = Outcome(SKIPPED if part.lacks else NOT_REACHED, part.lacks)

    def add(self, name: str, outcome: Outcome) -> None:
        self.outcomes[name] = outcome
        (self.folder / f"{name}.txt").write_text(outcome.log, encoding="utf-8")
        if outcome.result is not None:
            (self.folder / f"{name}.json").write_text(json.dumps(outcome.result, indent=1) + "\n")
        self.save()

    def save(self) -> None:
        (self.folder / "summary.txt").write_text(self.summary(), encoding="utf-8")
        place, name = self.folder.parent, self.folder.name
        with tempfile.TemporaryDirectory(dir=place) as drafts:  # so that the zip is always whole
            draft = shutil.make_archive(os.path.join(drafts, name), "zip", place, name)
            os.replace(draft, self.archive)

    def line(self, name: str) -> str:
        outcome = self.outcomes[name]
        seconds = f"{outcome.seconds:.0f} s" if outcome.seconds else ""
        return f"{name:<28}{outcome.status:<12}{seconds:>6}  {outcome.detail}".rstrip()

    def summary(self) -> str:
        passed = {name: x.result for name, x in self.outcomes.items() if x.status == PASSED}
        counts = Counter(outcome.status for outcome in self.outcomes.values())
        tally = ", ".join(
            f"{counts[kind]} {kind}" for kind in (PASSED, FAILED, SKIPPED, NOT_REACHED)
        )
        return "\n".join(
            [*map(self.line, self.outcomes), "", *targets(passed), "", f"Parts: {tally}.\n"]
        )


def take_report(report: Report, flags: argparse.Namespace) -> None:
    deadline = time.monotonic() + 60 * flags.minutes - 2 * GRACE_S

    def take(part: Part) -> Outcome | None:
        if part.lacks or (left_s := deadline - time.monotonic()) < 1:
            return None
        outcome = run_part(part, min(left_s, flags.part_seconds))
        if outcome.seconds >= left_s:  # not its own fault
            outcome.status, outcome.detail = NOT_REACHED, "the time ran out while it ran"
        report.add(part.name, outcome)
        print(report.line(part.name), flush=True)
        if outcome.detail == INTERRUPTED:
            raise KeyboardInterrupt
        return outcome

    def wanted(device: Any) -> list[Part]:
        parts = parts_for(device, flags.module, flags.gpu, flags.small)
        return [part for part in parts if part.name.startswith(tuple(flags.only or [""]))]

    first = device_part(flags.module, flags.gpu)
    report.expect([first, *wanted(None)])
    found = take(first)
    if found and found.detail.startswith("error:"):  # there is no card to ask, or no CuPy
        return
    report.expect(parts := wanted(found and found.result))
    for part in parts:
        outcome = take(part)
        has_failed = outcome and outcome.status == FAILED and STOPPED not in outcome.detail
        if has_failed and part.eager_flag:
            take(part.eagerly())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", type=int, default=0)
    parser.add_argument("--output", default="gpu-report", help="the folder, and the zip beside it")
    parser.add_argument("--minutes", type=float, default=9, help="for all the parts together")
    parser.add_argument("--part-seconds", type=float, default=150, help="for any one part")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the parts whose names start so")
    parser.add_argument("--small", action="store_true", help="tiny nets, to try the report itself")
    parser.add_argument("--module", default="layertime", help="tests.simulator needs no card")
    flags = parser.parse_args()
    names = [
        "device",
        *(part.name for part in parts_for(None, flags.module, flags.gpu, flags.small)),
    ]
    for start in flags.only or ():
        if not any(name.startswith(start) for name in names):
            parser.error(f"no part's name starts with {start}. They are {', '.join(names)}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        report = Report(os.path.normpath(flags.output))
    except OSError as error:
        parser.error(f"cannot make {flags.output} ({error.strerror}). Give another --output.")
    with contextlib.suppress(KeyboardInterrupt):
        take_report(report, flags)
    report.save()
    print(f"\n{report.summary()}The report is {report.archive}.")
    return int(any(outcome.status == FAILED for outcome in report.outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
