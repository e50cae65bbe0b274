"""layertime against PyTorch and Caffe on this CPU: forward plus full backward, interleaved.

python benchmarks/cpu.py [--caffe PATH] [NET:BATCH ...]
"""

from __future__ import annotations

import argparse
from statistics import median

from contestants import Caffe, Resident
from tabulate import tabulate

from layertime.backends.cpu.host import processor_name, usable_cores

NETS = ["caffenet:128", "vgg16:8", "resnet50:16", "googlenet:32", "mobilenet_v1:32", "caffenet:1"]
LAYOUTS = ["contiguous", "channels_last"]


def race(contestants: list[Resident | Caffe], rounds: int) -> None:
    for turn in range(rounds):
        for contestant in contestants[:: -1 if turn % 2 else 1]:
            contestant.take_turn()
    for contestant in contestants:
        contestant.close()


def ratios(peer: Resident, ours: Resident) -> list[float]:
    """The peer's time over ours, round by round."""
    return [theirs / own for theirs, own in zip(peer.seconds, ours.seconds, strict=True)]


def ratio_text(peer: Resident, ours: Resident) -> str:
    found = ratios(peer, ours)
    return f"{median(found):.2f}× ({min(found):.2f}–{max(found):.2f})"


def rows_for(net: str, arguments: argparse.Namespace) -> list[list[object]]:
    model, _, batch = net.rpartition(":")
    options = LAYOUTS + ["channels_last+compiled"] * arguments.compile
    ours = [
        Resident("layertime", engine, model, batch=int(batch))
        for engine in arguments.conv.split(",")
    ]
    peers = [Resident("PyTorch", option, model, batch=int(batch)) for option in options]
    caffe = [Caffe(arguments.caffe, model, int(batch))] if arguments.caffe else []
    race([*ours, *peers, *caffe], arguments.rounds)
    best, rows = min(peers, key=lambda peer: median(peer.seconds)), []
    for one in (*ours, *peers, *caffe):
        row = [net, one.name, 1e3 * median(one.seconds), one.peak_bytes / 1e9 or None]
        if one in ours:
            row.append(ratio_text(best, one))
            row += [
                f"{pick(c.seconds) / median(one.seconds):.2f}×"
                for c in caffe
                for pick in (median, min)
            ]
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=NETS, metavar="NET:BATCH")
    parser.add_argument("--conv", default="im2col,auto", help="layertime's engines")
    parser.add_argument("--caffe", help="the path of the caffe program")
    parser.add_argument("--compile", action="store_true", help="let torch.compile take part")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(f"{processor_name()}, {usable_cores()} threads; medians of {arguments.rounds} rounds")
    headers = ["net", "run", "ms", "peak GB", "speed over PyTorch's best"]
    headers += ["over Caffe's median", "over its best"] * bool(arguments.caffe)
    for net in arguments.nets:
        rows = rows_for(net, arguments)
        print(f"\n{tabulate(rows, headers, floatfmt=('', '', '.1f', '.2f'))}", flush=True)


if __name__ == "__main__":
    main()
