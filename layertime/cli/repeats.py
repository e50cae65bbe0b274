"""`time -repeats`: times one plan in several fresh processes, one after another.

Each gets the net as a pickle that this process has just made, since the model's file may have been
a pipe. It answers on its stdout in lines of JSON: its progress, and then a result or an error.
"""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from layertime.cli import interrupts
from layertime.errors import InputError, Interrupted, LayertimeError, RunError
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.measure.schedule import Schedule
from layertime.measure.timing import time_plan
from layertime.options import DeviceOptions
from layertime.plugins.loading import load_files, load_installed
from layertime.progress import Progress
from layertime.results.files import load_result, save_result
from layertime.results.repeats import joined
from layertime.results.result import Result

MOST_REPEATS = 1000
# It takes this process's import path, so that it runs the very same layertime.
_START = """
import sys
sys.path[:] = sys.argv[2:]
from layertime.cli import interrupts
interrupts.catch()
from layertime.cli.repeats import work
work(sys.argv[1])
"""


class Processes:
    """If one fails after others have finished, their result stands and `failure` says why."""

    def __init__(
        self,
        plan: Plan,
        options: DeviceOptions,
        schedule: Schedule,
        progress: Progress,
        plugins: Sequence[str] = (),
    ) -> None:
        options.check_can_compute(plan.options)
        assert plan.spec
        spec, net = plan.spec, plan.options
        if spec.source:  # it has its shapes built in
            spec, net = replace(spec, source=None), replace(net, batch=None, shape={})
        self._job, self._progress = (spec, net, options, schedule), progress
        self._plugins = list(plugins)
        self._runs: list[Result] = []
        self.failure: LayertimeError | None = None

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
            self.failure = error
            return self._result(count, "Stopped by an error")
        return joined(self._runs)

    def _result(self, count: int, why: str) -> Result:
        result = joined(self._runs)
        result.warnings.append(f"{why}, with samples from {len(self._runs)} of {count} processes.")
        return result

    def _run_all(self, count: int) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="layertime-") as folder:
                with open(Path(folder, "job"), "wb") as file:
                    pickle.dump((self._plugins, self._job), file)
                for number in range(1, count + 1):
                    self._run_one(Path(folder), f"process {number} of {count}")
        except OSError as error:
            remedy = "It needs to start Python, and room in the temporary folder."
            raise RunError(f"-repeats failed: {error.strerror}.", remedy=remedy) from None

    def _run_one(self, folder: Path, name: str) -> None:
        answer, said = folder / "result.json", {}
        answer.unlink(missing_ok=True)
        command = [sys.executable, "-c", _START, str(folder), *sys.path]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as child:
            assert child.stdout
            try:
                for line in child.stdout:
                    said = json.loads(line)
                    if "task" in said:
                        self._progress(f"{name}: {said['task']}", said["done"], said["total"])
            except KeyboardInterrupt:
                child.terminate()  # it saves the iterations that have finished
                try:
                    child.communicate()
                finally:
                    child.kill()
                self._runs += [load_result(answer)] if answer.exists() else []
                raise
        if "error" in said:
            raise (InputError if said["is_input"] else RunError)(said["error"])
        if not answer.exists():
            raise RunError(
                f"{name.capitalize()} ended with status {child.returncode}, and gave no result.",
                remedy="If the system killed it for memory, use a smaller -batch.",
            )
        self._runs.append(load_result(answer))


def work(folder: str) -> None:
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
        with open(Path(folder, "job"), "rb") as file:
            plugins, (spec, net, options, schedule) = pickle.load(file)
        load_installed()  # the first process has said which of them fail
        load_files(plugins)
        try:
            result = time_plan(make_plan(spec, net), options, schedule, progress)
        except Interrupted as stop:
            result = stop.partial
        interrupts.ignore()
        save_result(result, Path(folder, "result.json"))
    except KeyboardInterrupt:
        sys.exit(interrupts.exit_status())
    except Exception as error:
        text = (
            str(error) if isinstance(error, LayertimeError) else f"{type(error).__name__}: {error}"
        )
        say(error=text, is_input=isinstance(error, InputError))
