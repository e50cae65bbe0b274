"""`time -repeats`: times one plan in several fresh processes, one after another.

Each gets the net on its stdin, as a pickle that this process has just made, since the model's file
may have been a pipe. It answers on its stdout in lines of JSON: its progress, and then a result or
an error. The pickle's file has no name, so nothing is left behind however the processes end.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import IO, Any

from layertime.api.listeners import Listener
from layertime.errors import InputError, Interrupted, LayertimeError, RunError
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.layers.base import Layer
from layertime.measure.schedule import Schedule
from layertime.measure.timing import time_plan
from layertime.measure.warnings import about_noise
from layertime.options.engines import ENGINES, OURS
from layertime.options.records import DeviceOptions
from layertime.plugins.loading import load_files, load_installed
from layertime.results.repeats import joined
from layertime.results.result import Result
from layertime.saved.json_form import from_json, to_json
from layertime.support import interrupts
from layertime.support.units import listing

MOST_REPEATS = 1000
# It takes this process's import path, so that it runs the very same layertime.
_START = """
import sys
sys.path[:] = sys.argv[1:]
from layertime.support import interrupts
interrupts.catch()
from layertime.api.repeats import work
work()
"""


class Processes:
    """If one fails after others have finished, their result stands and the listener hears why."""

    def __init__(
        self,
        plan: Plan,
        options: DeviceOptions,
        schedule: Schedule,
        plugins: Sequence[str],
        listener: Listener,
    ) -> None:
        options.check_can_compute(plan.options)
        assert plan.spec
        # It has its shapes built in, but another runtime runs the source itself.
        spec = replace(plan.spec, source=None) if options.runtime == OURS else plan.spec
        needed = _registered() & {options.conv, *(step.type for step in plan.unfused)}
        self._job = (plugins, needed, spec, plan.options, options, schedule)
        self._listener = listener
        self._runs: list[Result] = []

    def run(self, count: int) -> Result:
        try:
            self._run_all(count)
        except KeyboardInterrupt:
            if not self._runs:
                raise
            raise Interrupted(self._result(count, "Interrupted")) from None
        except LayertimeError as error:
            if not self._runs:
                raise
            self._listener.fail(error)
            return self._result(count, "Stopped by an error")
        return self._joined()

    def _joined(self) -> Result:
        """Noise is judged by all the samples: among many processes, some will have had a stall."""
        for run in self._runs:
            noise = about_noise(run)
            run.warnings = [warning for warning in run.warnings if warning not in noise]
        result = joined(self._runs)
        result.warnings += about_noise(result)
        return result

    def _result(self, count: int, why: str) -> Result:
        result = self._joined()
        result.warnings.append(f"{why}, with samples from {len(self._runs)} of {count} processes.")
        return result

    def _run_all(self, count: int) -> None:
        try:
            with tempfile.TemporaryFile() as job:
                pickle.dump(self._job, job)
                job.flush()
                for number in range(1, count + 1):
                    self._run_one(job, f"process {number} of {count}")
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise _cannot_send(error) from None
        except OSError as error:
            remedy = "It needs to start Python, and room in the temporary folder."
            raise RunError(f"-repeats failed: {error.strerror}.", remedy=remedy) from None

    def _run_one(self, job: IO[bytes], name: str) -> None:
        os.lseek(job.fileno(), 0, os.SEEK_SET)  # the process before has moved it
        command = [sys.executable, "-c", _START, *sys.path]
        said: dict[str, Any] = {}
        with subprocess.Popen(command, stdin=job, stdout=subprocess.PIPE) as child:
            try:
                assert child.stdout
                for line in child.stdout:
                    said = self._hear(line)
                    if "task" in said:
                        task = f"{name}: {said['task']}"
                        self._listener.progress(task, said["done"], said["total"])
                child.wait()
            except KeyboardInterrupt:
                child.terminate()  # it answers with the iterations that have finished
                for line in child.stdout or ():
                    self._hear(line)
                raise
            finally:
                child.kill()
                child.wait()
        if "error" in said:
            raise (InputError if said["is_input"] else RunError)(said["error"])
        if "result" not in said:
            raise RunError(
                f"{name.capitalize()} ended with status {child.returncode}, and gave no result.",
                remedy="If the system killed it for memory, use a smaller -batch.",
            )

    def _hear(self, line: bytes) -> dict[str, Any]:
        """Keeps a result. A line that a signal has cut short says nothing."""
        said: dict[str, Any] = {}
        with contextlib.suppress(json.JSONDecodeError):
            said = json.loads(line)
        if "result" in said:
            result = from_json(Result, said["result"])
            assert isinstance(result, Result)
            self._runs.append(result)
        return said


def work() -> None:
    """The whole life of one such process."""
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what a library prints must not get in between

    def say(**message: Any) -> None:
        try:
            channel.write(json.dumps(message) + "\n")
        except OSError:  # nobody is waiting any more
            os._exit(1)

    def progress(task: str, done: int, total: int) -> None:
        interrupts.stop_if_asked()
        say(task=task, done=done, total=total)

    try:
        plugins, needed, spec, net, options, schedule = _job()
        load_installed()  # the first process has said which of them fail
        load_files(plugins)
        if missing := sorted(needed - _registered()):
            raise InputError(
                f"The fresh processes of -repeats lack {listing(missing)}.",
                remedy="Register your own engines and layers in a file, and give that as plugin.",
            )
        try:
            result = time_plan(make_plan(spec, net), options, schedule, progress)
        except Interrupted as stop:
            result = stop.partial
        interrupts.ignore()
        say(result=to_json(result))
    except KeyboardInterrupt:
        sys.exit(interrupts.exit_status())
    except Exception as error:
        text = (
            str(error) if isinstance(error, LayertimeError) else f"{type(error).__name__}: {error}"
        )
        say(error=text, is_input=isinstance(error, InputError))


def _job() -> Any:
    warnings.filterwarnings("ignore", category=FutureWarning)  # PyTorch's, about its own pickles
    try:
        return pickle.load(sys.stdin.buffer)
    except (AttributeError, ImportError) as error:  # a class of a script's, or a notebook's
        raise _cannot_send(error) from None


def _cannot_send(error: Exception) -> InputError:
    cause = f"The module cannot be sent to other processes: {error}."
    return InputError(cause, remedy="Define it in a file that they can import.")


def _registered() -> set[str]:
    return {*ENGINES, *Layer.registry, *Layer.plugins}
