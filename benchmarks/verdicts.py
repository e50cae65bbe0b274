"""How often `compare` calls a difference between saved runs, when there is none and when there is.

python benchmarks/verdicts.py [--keep FOLDER] [EXPERIMENT ...]

All of it takes about 50 minutes, on an idle machine. Runs that are already in FOLDER are not
made again.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import NamedTuple

from tabulate import tabulate

from layertime.backends.cpu.host import processor_name, usable_cores
from layertime.results.comparison import RivalComparison
from layertime.saved.files import load_comparison

COMMANDS = ("-model lenet -iterations 25", "-model resnet20 -batch 16 -iterations 5")
BLOCK = """
layer {{ name: "conv{n}" type: "Convolution" bottom: "x{before}" top: "x{n}"
        convolution_param {{ num_output: 32 kernel_size: 3 pad: 1 }} }}
layer {{ name: "relu{n}" type: "ReLU" bottom: "x{n}" top: "x{n}" }}"""
# Busy for up to six seconds, then idle for up to two.
COMPETITOR = """
import random, time
while True:
    until = time.monotonic() + random.uniform(0.5, 6)
    while time.monotonic() < until:
        pass
    time.sleep(random.uniform(0, 2))
"""


class Experiment(NamedTuple):
    pairs: int
    repeats: int
    is_busy: bool = False
    is_real: bool = False  # the baseline has 1.3 times the layers


EXPERIMENTS = {
    "single": Experiment(40, 1),
    "single-busy": Experiment(20, 1, is_busy=True),
    "repeats": Experiment(20, 5),
    "repeats-busy": Experiment(20, 5, is_busy=True),
    "real": Experiment(20, 5, is_real=True),
}


def chain(blocks: int, folder: Path) -> str:
    """The flags for a net whose time is in proportion to its blocks."""
    path = folder / f"chain{blocks}.prototxt"
    start = 'force_backward: true input: "x0" input_dim: [8, 32, 24, 24]'
    path.write_text(start + "".join(BLOCK.format(n=n + 1, before=n) for n in range(blocks)))
    return f"-model {path.name} -iterations 10"


@contextlib.contextmanager
def competitor(is_wanted: bool) -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-c", COMPETITOR]) if is_wanted else None
    try:
        yield
    finally:
        if process:
            process.kill()
            process.wait()


def run_pair(name: str, number: int, folder: Path) -> RivalComparison:
    experiment, files = EXPERIMENTS[name], [folder / f"{name}-{number}{x}.json" for x in "ab"]
    commands = [COMMANDS[number % len(COMMANDS)]] * 2
    if experiment.is_real:
        commands = [chain(13, folder), chain(10, folder)]
    for side in random.Random(number).sample((0, 1), 2):
        if not files[side].exists():
            line = f"time {commands[side]} -repeats {experiment.repeats} -output {files[side].name}"
            command = [sys.executable, "-m", "layertime", *line.split()]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return load_comparison(list(map(str, files))).comparisons[0]


def deviation(ratios: list[float]) -> float:
    """Of one run, from the ratios of pairs."""
    return math.sqrt(fmean(math.log(ratio) ** 2 for ratio in ratios) / 2)


def summary(name: str, pairs: list[RivalComparison]) -> list[object]:
    truth = 1.3 if EXPERIMENTS[name].is_real else 1
    totals = [pair.total for pair in pairs]
    by_layer: dict[tuple[str, str], list[float]] = {}
    for pair in pairs:
        for layer in pair.layers:
            if layer.speedup.speedup and layer.type != "Input":
                by_layer.setdefault((pair.noise.a.net.name, layer.name), []).append(
                    layer.speedup.speedup
                )
    called = ("faster", "slower")
    return [
        name,
        f"{sum(total.verdict in called for total in totals)} of {len(pairs)}",
        sum(total.low <= truth <= total.high for total in totals),
        sum(any(layer.speedup.verdict in called for layer in pair.layers) for pair in pairs),
        f"±{median(total.high / total.speedup for total in totals) - 1:.0%}",
        sum(bool(pair.noise.causes) for pair in pairs),
        f"{deviation([total.speedup / truth for total in totals]):.1%}",
        f"{quantiles(map(deviation, by_layer.values()), n=10)[-1]:.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="EXPERIMENT", help=", ".join(EXPERIMENTS))
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - EXPERIMENTS.keys():
        parser.error(f"no such experiment: {', '.join(unknown)}")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        for name in arguments.names or EXPERIMENTS:
            with competitor(EXPERIMENTS[name].is_busy):
                pairs = [run_pair(name, n, folder) for n in range(EXPERIMENTS[name].pairs)]
            rows.append(summary(name, pairs))
    headers = ["experiment", "called", "intervals that hold the truth", "pairs with a layer called"]
    headers += ["median interval", "widened", "deviation of a run", "of a layer (p90)"]
    print(f"{processor_name()}, {usable_cores()} cores\n")
    print(tabulate(rows, headers, "pipe"))


if __name__ == "__main__":
    main()
