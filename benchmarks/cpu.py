"""layertime against PyTorch, Caffe and ONNX Runtime on this CPU, interleaved.

python benchmarks/cpu.py [--caffe PATH] [NET:BATCH ...]   forward plus full backward
python benchmarks/cpu.py --convolutions [NET:BATCH ...]   the same, of the convolutions alone
python benchmarks/cpu.py --inference [NET:BATCH ...]      forward, against ONNX Runtime
"""

from __future__ import annotations

import argparse
from statistics import median

from contestants import Caffe, Resident
from tabulate import tabulate

from layertime.backends.cpu.blas_threads import numpys_blas
from layertime.backends.cpu.host import default_threads, processor_name

NETS = ["caffenet:128", "vgg16:8", "resnet50:16", "googlenet:32", "mobilenet_v1:32"]
NETS += ["resnet20:128", "lenet:64", "caffenet:1", "resnet20:1", "lenet:1"]
INFERENCE_NETS = ["caffenet:8", "vgg16:8", "resnet50:8", "resnet50:1", "googlenet:8"]
INFERENCE_NETS += ["mobilenet_v1:8", "mobilenet_v1:1", "resnet20:128", "lenet:64"]
CONV_HELP = "layertime's engines, where auto+fuse is -conv auto -fuse (default: %(default)s)"
LAYOUTS = ["contiguous", "channels_last"]


def machine() -> str:
    """With the kernels that OpenBLAS chose, since OPENBLAS_CORETYPE can hold it back."""
    kernels = numpys_blas().get("architecture")
    return f"{processor_name()}, {default_threads()} threads, BLAS for {kernels}"


def net_and_batch(word: str) -> str:
    if not word.rpartition(":")[2].isdigit():
        raise argparse.ArgumentTypeError(f"{word} has no batch: write it as {word}:32")
    return word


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
    work = {"batch": int(batch), "inference": arguments.inference}
    work["only_convolutions"] = arguments.convolutions
    ours = [Resident("layertime", engine, model, **work) for engine in arguments.conv.split(",")]
    if arguments.inference:
        peers = [Resident("ONNX Runtime", "optimised", model, **work)]
    else:
        options = [*LAYOUTS, "channels_last+compiled"] if arguments.compile else LAYOUTS
        peers = [Resident("PyTorch", option, model, **work) for option in options]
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
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("nets", nargs="*", metavar="NET:BATCH", type=net_and_batch)
    parser.add_argument("--conv", default="im2col,auto,auto+fuse", help=CONV_HELP)
    work = parser.add_mutually_exclusive_group()
    work.add_argument("--inference", action="store_true")
    work.add_argument("--convolutions", action="store_true")
    work.add_argument("--caffe", help="the path of the caffe program")
    parser.add_argument("--compile", action="store_true", help="let torch.compile take part")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(f"{machine()}; medians of {arguments.rounds} rounds")
    headers = ["net", "run", "ms", "peak GB", "speed over the best peer"]
    if arguments.caffe:
        headers += ["over Caffe's median", "over its best"]
    for net in arguments.nets or (INFERENCE_NETS if arguments.inference else NETS):
        rows = rows_for(net, arguments)
        print(f"\n{tabulate(rows, headers, floatfmt=('', '', '.1f', '.2f'))}", flush=True)


if __name__ == "__main__":
    main()
