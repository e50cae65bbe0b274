"""How true `-runtime` is to each runtime, and how well layertime's own kernels predict it.

python benchmarks/runtimes.py [MODEL:BATCH ...]             inference
python benchmarks/runtimes.py --train [MODEL:BATCH ...]     forward plus backward, in PyTorch
"""

from __future__ import annotations

import argparse
import contextlib
import time
from collections.abc import Callable
from statistics import median

import numpy as np
from peers import onnxruntime_step, pytorch_step, session_step
from tabulate import tabulate

from layertime.backends.cpu.host import default_threads, processor_name
from layertime.binding.memory import open_device
from layertime.graph.plan import Plan
from layertime.graph.planner import make_plan, with_fusion
from layertime.measure.loop import take_samples
from layertime.measure.runtime_sampler import runtime_sampler
from layertime.measure.sampler import Sampler
from layertime.measure.schedule import Schedule, totals_of
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions, NetOptions
from layertime.readers.loading import load_spec
from layertime.results.regrouping import regrouped
from layertime.results.result import OWN_WORK, Result
from layertime.runtimes.onnx_graphs import own_graph
from layertime.runtimes.opening import Opening
from layertime.support.progress import silent

NETS = ["caffenet:8", "resnet50:1", "mobilenet_v1:1", "resnet20:32"]
CHANGES_OF_LAYOUT = ("ReorderInput", "ReorderOutput", "Transpose")
TURN_S, REST_S = 0.25, 0.1


def bare_step(plan: Plan, options: DeviceOptions) -> Callable[[], None]:
    if options.runtime == "pytorch":
        return pytorch_step(plan, set(), options)
    opening = Opening(options, open_device(options))
    if not opening.is_native(plan):
        return onnxruntime_step(plan, default_threads())
    graph = own_graph(plan.spec.source.model, plan, opening.drawn_inputs(plan))
    return session_step(graph, default_threads())


def turn(seconds_of: Callable[[], float]) -> float:
    """The median of a stretch of them, after a rest in which spinning threads fall asleep."""
    time.sleep(REST_S)
    seconds_of()
    start, found = time.perf_counter(), []
    while len(found) < 3 or time.perf_counter() - start < TURN_S:
        found.append(seconds_of())
    return median(found)


def timed(step: Callable[[], None]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def rank_correlation(a: list[float], b: list[float]) -> float:
    return np.corrcoef([np.argsort(np.argsort(values)) for values in (a, b)])[0, 1]


def predictions(ours: Result, theirs: Result) -> list[float]:
    """How well our times, and FLOPs, rank the runtime's convolutions and inner products."""
    own = {layer.name: layer.mean_ms for layer in regrouped(ours, [], like=theirs)[0].layers}
    rows = [x for x in theirs.layers if x.weight_uses and x.name in own]
    times = [row.mean_ms for row in rows]
    guesses = [own[row.name] for row in rows], [row.flops for row in rows]
    return [rank_correlation(times, guess) for guess in guesses]


def rows_for(net: str, trains: bool, rounds: int) -> list[list[object]]:
    model, _, batch = net.rpartition(":")
    mode = {} if trains else {"phase": "TEST", "backward": "none"}
    plan = make_plan(load_spec(model), NetOptions(batch=int(batch), share_arrays=True, **mode))
    names = ["pytorch"] if trains else ["pytorch", "onnxruntime"]
    with contextlib.ExitStack() as stack:
        samplers = {"layertime": Sampler(set_up(with_fusion(plan, False), DeviceOptions()))}
        samplers["layertime"].races_a_runtime, bare = True, {}
        for name in names:
            options = DeviceOptions(runtime=name)
            samplers[name] = stack.enter_context(runtime_sampler(plan, options, silent))
            bare[name] = bare_step(plan, options)
        for sampler in samplers.values():
            sampler.look()
        taken = {name: [] for name in samplers}
        alone, looped, raced = ({name: [] for name in samplers} for _ in range(3))

        def sample(name: str) -> float:
            taken[name].append(both := samplers[name].sample())
            return sum(profile.total for profile in both)

        for _ in range(rounds):
            for name in samplers:
                alone[name].append(turn(lambda name=name: sample(name)))
                if name in bare:
                    looped[name].append(turn(lambda name=name: timed(bare[name])))
            time.sleep(REST_S)  # the bare loops' threads are no part of a race
            race = [[] for _ in samplers]
            take_samples(list(samplers.values()), race, Schedule(len(samplers) + 1), silent)
            for name, own in zip(samplers, race, strict=True):
                raced[name].append(median(totals_of(own[1:])))
        results = {name: samplers[name].result(taken[name]) for name in samplers}
    rows = []
    for name, result in results.items():
        row = [f"{plan.name}, {batch}", name, 1e3 * median(alone[name])]
        row.append(median(np.divide(raced[name], alone[name])))
        if name in bare:
            kept = [x for x in result.layers if x.name not in CHANGES_OF_LAYOUT]
            in_layers = sum(x.mean_ms for x in kept if x.type != OWN_WORK)
            row += [median(np.divide(alone[name], looped[name]))]
            row += [in_layers / sum(x.mean_ms for x in kept)]
            row += [sum(x.mean_ms for x in result.layers) / result.mean_ms]
            row += predictions(results["layertime"], result)
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("nets", nargs="*", metavar="MODEL:BATCH")
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(f"{processor_name()}, {default_threads()} threads; medians of {arguments.rounds} rounds")
    headers = ["net", "runtime", "ms", "race/alone", "total/bare loop", "in layers", "rows/total"]
    headers += ["ranked by ours", "by FLOPs"]
    for net in arguments.nets or NETS:
        rows = rows_for(net, arguments.train, arguments.rounds)
        print(f"\n{tabulate(rows, headers, floatfmt='.2f')}", flush=True)


if __name__ == "__main__":
    main()
