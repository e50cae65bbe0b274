"""layertime against itself, interleaved: another commit, another Python, or other threads.

git worktree add ../before COMMIT
python benchmarks/gains.py --checkout ../before [NET:BATCH ...]
python benchmarks/gains.py --python PATH [NET:BATCH ...]      it needs layertime's dependencies
python benchmarks/gains.py --threads 2,1,16 [NET:BATCH ...]   the first is the baseline
"""

from __future__ import annotations

import argparse
from pathlib import Path
from statistics import median

from contestants import Resident, Side
from cpu import CONV_HELP, INFERENCE_NETS, NETS, machine, net_and_batch, race, ratio_text
from tabulate import tabulate


def sides_of(arguments: argparse.Namespace) -> dict[str, dict[str, object]]:
    """The keywords of each contestant, the baseline first."""
    if arguments.checkout:
        return {"before": {"side": Side(checkout=arguments.checkout.resolve())}, "now": {}}
    if arguments.python:
        return {"this Python": {}, "that Python": {"side": Side(python=arguments.python)}}
    return {f"{n} threads": {"threads": int(n)} for n in arguments.threads.split(",")}


def rows_for(net: str, engine: str, arguments: argparse.Namespace) -> list[list[object]]:
    model, _, batch = net.rpartition(":")
    work = {"batch": int(batch), "inference": arguments.inference}
    sides = {
        name: Resident("layertime", engine, model, **work, **keywords)
        for name, keywords in sides_of(arguments).items()
    }
    baseline, *_ = contestants = list(sides.values())
    race(contestants, arguments.rounds)
    return [
        [net, engine, name, 1e3 * median(one.seconds), one.peak_bytes / 1e6]
        + [ratio_text(baseline, one)] * (one is not baseline)
        for name, one in sides.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("nets", nargs="*", metavar="NET:BATCH", type=net_and_batch)
    rivals = parser.add_mutually_exclusive_group(required=True)
    rivals.add_argument("--checkout", type=Path)
    rivals.add_argument("--python")
    rivals.add_argument("--threads", metavar="N,N")
    parser.add_argument("--conv", default="im2col,auto+fuse", help=CONV_HELP)
    parser.add_argument("--inference", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(f"{machine()}; medians of {arguments.rounds} rounds")
    headers = ["net", "engine", "side", "ms", "peak MB", "speed over the baseline"]
    for net in arguments.nets or (INFERENCE_NETS if arguments.inference else NETS):
        engines = arguments.conv.split(",")
        rows = [row for engine in engines for row in rows_for(net, engine, arguments)]
        print(f"\n{tabulate(rows, headers, floatfmt=('', '', '', '.2f', '.0f'))}", flush=True)


if __name__ == "__main__":
    main()
