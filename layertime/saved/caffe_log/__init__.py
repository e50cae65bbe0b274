"""Reads the log of `caffe time`, or our own imitation of it, as results.

`transport` and `margins` turn its text back into glog's entries. Then `messages` finds what they
say, and `runs` sorts that into runs. `results` makes a result of each, with `facts` and `work`.
`docs/caffe-logs.md` says what is read.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from layertime.errors import InputError, Kind, Place, Problem
from layertime.results.result import Result
from layertime.saved.caffe_log.facts import NOTHING_STATED, Stated
from layertime.saved.caffe_log.messages import Says, messages_of
from layertime.saved.caffe_log.results import result_of
from layertime.saved.caffe_log.runs import Run, read_echo, runs_of, value_of
from layertime.saved.caffe_log.transport import entries_of
from layertime.support.gc_pause import collector_paused
from layertime.support.units import plural

_MOST_NOTES = 10
# Any log has some of these whole, however it is wrapped.
SIGNS = ("orward", "Creating", "Created", "Benchmark", "Initializing", "Check failed")


@dataclass
class Log:
    finished: dict[int, Result]  # by the run's place in the log, counted from 1
    notes: list[str]  # on the other runs
    ends_unfinished: bool  # its newest `caffe time` run is not among the finished ones

    def last(self) -> Result:
        result, notes = self.finished[max(self.finished)], list(self.notes)
        if len(self.finished) > 1:
            notes.append(
                f"the log holds {len(self.finished)} finished runs, and this is the last. "
                "`layertime report` shows them all, in any format but caffe."
            )
        return replace(result, notes=result.notes + notes)


@collector_paused()
def read_log(text: str, file: str, stated: Stated = NOTHING_STATED) -> Log | None:
    """None if this is no Caffe log."""
    if not any(sign in text for sign in SIGNS):  # spares a large file of another kind the reading
        return None
    runs = runs_of([message for entry in entries_of(text) for message in messages_of(entry)])
    if not runs:
        return None
    finished = {}
    problems = {}
    for number, run in enumerate(runs, 1):
        try:
            finished[number] = result_of(run, file, stated)
        except InputError as error:
            [problems[number]] = error.problems
    last = max(finished, default=0)
    # An earlier run must not stand in for a later one that lacks only its batch.
    unbatched = [n for n in problems if n > last and problems[n].kind is Kind.MISSING_SHAPE]
    if unbatched or not finished:
        number = max(unbatched or problems)
        subject = "this Caffe log" if len(runs) == 1 else f"run {number} of this Caffe log"
        problem = problems[number]
        raise InputError(f"{subject} {problem.cause}", Place(file), remedy=problem.remedy)
    ends_unfinished = any(not run.last(Says.TRAINING) for run in runs[last:])
    return Log(finished, _left_out(runs, problems), ends_unfinished)


def _left_out(runs: list[Run], problems: dict[int, Problem]) -> list[str]:
    notes = []
    for number, problem in list(problems.items())[:_MOST_NOTES]:
        nets = [net for net in runs[number - 1].nets if net.is_announced]
        name = value_of(read_echo(nets[0]).fields, "name") if nets else ""
        subject = f"run {number} of the log ({name})" if name else f"run {number} of the log"
        remedy = problem.remedy if problem.kind is Kind.MISSING_SHAPE else ""
        notes.append(f"{subject} is left out, because it {problem.cause} {remedy}".rstrip())
    if len(problems) > _MOST_NOTES:
        notes.append(f"the log has {plural(len(problems), 'run')} in all that can't be shown.")
    return notes
