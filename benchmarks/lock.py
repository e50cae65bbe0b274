"""How much of an iteration holds the interpreter's lock, with the work cut for many threads.

pip install py-spy
python benchmarks/lock.py [--threads 16] [--conv im2col,auto+fuse] [NET:BATCH ...]

One thread runs every piece, so that none waits for the lock, and py-spy stops it at random to see
whether it holds it. That share cannot run side by side on any machine. Larger pieces would lower it
and leave cores idle, so the table also has the speed-up that the pieces allow at best.
"""

from __future__ import annotations

import argparse
import heapq
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from time import perf_counter

from contestants import make_step
from cpu import CONV_HELP, net_and_batch
from tabulate import tabulate

from layertime.backends.cpu import threads

NETS = ["caffenet:128", "resnet50:16", "mobilenet_v1:32", "resnet20:128"]
SAMPLES_PER_S = 400


def best_speed_up(step) -> float:
    """Each piece is timed, and given to the thread that would be free first."""
    saved = 0.0

    def run(pool, task, pieces):
        nonlocal saved
        ends = [0.0] * pool.size
        for piece in pieces:
            start = perf_counter()
            task(pool.caller(), piece)
            heapq.heapreplace(ends, ends[0] + perf_counter() - start)
        saved += sum(ends) - max(ends)

    real, threads.ThreadPool.run = threads.ThreadPool.run, run
    start = perf_counter()
    step()
    whole = perf_counter() - start
    threads.ThreadPool.run = real
    return whole / (whole - saved)


class Unread:
    """The inbox of a helper that never wakes, so that the caller takes every piece."""

    def put(self, order: object) -> None:
        pass


def serve(engine: str, model: str, keywords: dict[str, object]) -> None:
    threads.ThreadPool._inbox = lambda pool, index: Unread()
    step = make_step("layertime", engine, model, keywords)
    step()
    print(best_speed_up(step), flush=True)
    while True:
        step()


def holders(pid: int, seconds: int) -> Counter[str]:
    """The samples in which the lock was held, by the line that was running."""
    with tempfile.TemporaryDirectory() as folder:
        stacks = Path(folder, "stacks")
        command = ["py-spy", "record", "--gil", "--format", "raw", "--pid", pid, "-o", stacks]
        command += ["--rate", SAMPLES_PER_S, "--duration", seconds]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        found: Counter[str] = Counter()
        for line in stacks.read_text().splitlines():
            stack, _, count = line.rpartition(" ")
            found[stack.rpartition(";")[2]] += int(count)
    return found


def row_for(net: str, engine: str, arguments: argparse.Namespace) -> list[str]:
    model, _, batch = net.rpartition(":")
    keywords = {"batch": int(batch), "threads": arguments.threads}
    command = [sys.executable, __file__, "--serve", json.dumps([engine, model, keywords])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            speed_up = float(process.stdout.readline())
            found = holders(process.pid, arguments.seconds)
        finally:
            process.kill()
    samples = SAMPLES_PER_S * arguments.seconds
    for place, count in found.most_common(arguments.lines):
        print(f"{count / samples:6.2%}  {place}")
    return [net, engine, f"{found.total() / samples:.1%}", f"{speed_up:.1f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("nets", nargs="*", metavar="NET:BATCH", type=net_and_batch, default=NETS)
    parser.add_argument("--conv", default="im2col,auto+fuse", help=CONV_HELP)
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--seconds", type=int, default=15)
    parser.add_argument("--lines", type=int, default=0, help="show those that hold it most")
    parser.add_argument("--serve", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(*arguments.serve)
    engines = arguments.conv.split(",")
    rows = [row_for(net, engine, arguments) for net in arguments.nets for engine in engines]
    print(tabulate(rows, ["net", "engine", "lock held", "speed-up that the pieces allow"]))


if __name__ == "__main__":
    main()
