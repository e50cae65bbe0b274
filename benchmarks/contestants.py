"""Each contestant runs in a process of its own, so that thread pools and memory stay apart."""

from __future__ import annotations

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

from layertime import load_result
from layertime.backends.cpu.host import default_threads
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan
from layertime.measure.sampler import Sampler, capture_graphs
from layertime.measure.setup import set_up
from layertime.options.records import GRAPH, DeviceOptions, NetOptions
from layertime.readers.loading import load_spec
from layertime.readers.prototxt.printer import to_prototxt

# Without these, glibc hands PyTorch's tensors back to the system in every iteration.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
LEAST_TURN_S = 0.5
REST_S = 0.2  # idle thread pools spin for a while before they sleep


class Side(NamedTuple):
    """Whose code a contestant runs, and under which Python."""

    checkout: Path = Path(__file__).resolve().parents[1]
    python: str = sys.executable


HERE = Side()


class Resident:
    """layertime, PyTorch or ONNX Runtime, set up once, which runs a turn whenever it is asked."""

    def __init__(
        self, tool: str, option: str, model: str, side: Side = HERE, **options: object
    ) -> None:
        self.name, self.seconds, self.peak_bytes = f"{tool} {option}", [], 0
        script = side.checkout / "benchmarks" / Path(__file__).name
        memory = KEEP_MEMORY if tool == "PyTorch" else {}
        self._process = subprocess.Popen(
            [side.python, script, json.dumps([tool, option, model, options])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | memory | {"PYTHONPATH": str(side.checkout)},
        )
        self._answer()

    def _answer(self) -> float:
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"{self.name} stopped.")
        seconds, self.peak_bytes = json.loads(line)
        time.sleep(REST_S)
        return seconds

    def take_turn(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.seconds.append(self._answer())

    def close(self) -> None:
        self._process.communicate()


class Caffe:
    """`caffe time`, with a loss appended so that its backward does the same work as ours."""

    name, peak_bytes = "Caffe", 0

    def __init__(self, program: str, model: str, batch: int) -> None:
        spec = load_spec(model)
        plan = make_plan(spec, NetOptions())
        self._program, self.seconds = program, []
        self._text = to_prototxt(spec).replace(f"dim: {plan.batch}", f"dim: {batch}", 1)
        for index, edge in enumerate(plan.outputs):
            self._text += (
                f'layer {{ name: "loss{index}" type: "Reduction" bottom: "{edge.name}" '
                f'top: "loss{index}" loss_weight: 1 }}\n'
            )
        self._batch = batch

    def take_turn(self) -> None:
        iterations = math.ceil(LEAST_TURN_S / min(self.seconds, default=LEAST_TURN_S))
        with tempfile.TemporaryDirectory() as folder:
            model, log = Path(folder, "net.prototxt"), Path(folder, "log")
            model.write_text(self._text)
            command = [self._program, "time", "-model", model, "-iterations", str(iterations)]
            threads = {"OPENBLAS_NUM_THREADS": str(default_threads())}
            done = subprocess.run(
                command, capture_output=True, check=True, env=os.environ | threads
            )
            log.write_bytes(done.stderr)
            result = load_result(log)
        if result.net.batch != self._batch:
            raise SystemExit(f"Caffe ran batch {result.net.batch}. Set {self._batch} in the file.")
        self.seconds.append((result.forward_s + result.backward_s) / iterations)

    def close(self) -> None:
        pass


def _peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def make_step(tool: str, option: str, model: str, keywords: dict[str, Any]) -> Callable[[], None]:
    """One iteration. With `only_convolutions`, it leaves every other layer out."""
    net = NetOptions(batch=keywords.pop("batch"), fuse=option.endswith("+fuse"))
    if keywords.pop("inference", False):
        net = replace(net, phase="TEST", backward="none")
    only_convolutions = keywords.pop("only_convolutions", False)
    # As the commands do, unless the arrays are read out of turn.
    net = replace(net, share_arrays=tool == "layertime" and not only_convolutions)
    plan = make_plan(load_spec(model), net)
    engine = option.removesuffix("+fuse") if tool == "layertime" else None
    options = DeviceOptions(**keywords, conv=engine)
    if tool == "layertime":
        return _our_step(plan, options, only_convolutions)
    from peers import onnxruntime_step, pytorch_step  # late, to leave our peak memory alone

    if tool == "ONNX Runtime":
        return onnxruntime_step(plan, default_threads())
    import torch

    torch.set_num_threads(default_threads())
    if options.gpu is not None:
        torch.cuda.set_device(options.gpu)
    ways = {*option.split("+"), options.gpu_launch}
    return pytorch_step(plan, ways, options, only_convolutions)


def _our_step(plan: Plan, options: DeviceOptions, only_convolutions: bool) -> Callable[[], None]:
    net = set_up(plan, options)
    sampler = Sampler(net)
    capture_graphs([sampler])
    if sampler.why_eager:
        raise SystemExit(f"The contestants would not launch alike: {sampler.why_eager}.")
    calls = sampler.calls()
    if only_convolutions:
        net.run(calls)  # leaves real gradients where each convolution reads them
        both = [*net.forward_calls.items(), *net.backward_calls.items()]
        calls = [call for step, call in both if step.type == "Convolution"]
        if options.gpu_launch == GRAPH:
            with net.running():
                calls = net.device.capture([calls])

    def step() -> None:
        with net.running():
            net.device.wall_time(calls)

    return step


def _serve(step: Callable[[], None]) -> None:
    step()
    while True:
        times: list[float] = []
        while sum(times) < LEAST_TURN_S:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        print(json.dumps([median(times), _peak_bytes()]), flush=True)
        if not sys.stdin.readline():
            return


if __name__ == "__main__":
    _serve(make_step(*json.loads(sys.argv[1])))
