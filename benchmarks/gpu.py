"""On a real card: both engines beside PyTorch with cuDNN.

python benchmarks/gpu.py [--gpu 0] [--precision fp32] [--layout nchw] [NET:BATCH ...]

Each net races whole, and then with its convolutions alone: PyTorch's LRN is several operations,
so a win on the whole of CaffeNet could hide slower convolutions. All contestants launch alike.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

from contestants import Resident
from cpu import LAYOUTS, race, ratio_text, ratios
from gpu_parts import ENGINES, LEAST_RATIO, SKIPPED_STATUS
from tabulate import tabulate

NETS = ["caffenet:128", "resnet50:32"]
PARTS = ["whole", "convolutions"]


def has_pytorch() -> bool:
    try:
        import torch
    except (ImportError, OSError):
        return False
    return torch.cuda.is_available()


def cudnn_over_pytorch(model: str, part: str, rounds: int, **settings: object) -> dict[str, Any]:
    """Prints every contestant's time. `ratio` is the cuDNN path's speed over PyTorch's best."""
    settings["only_convolutions"] = part == "convolutions"
    ours = [Resident("layertime", engine, model, **settings) for engine in ENGINES]
    peers = [Resident("PyTorch", layout, model, **settings) for layout in LAYOUTS]
    race([*ours, *peers], rounds)
    best = min(peers, key=lambda peer: median(peer.seconds))
    rows = [[one.name, 1e3 * median(one.seconds), ratio_text(best, one)] for one in ours + peers]
    headers = [f"{model}, {part}", "ms", "speed over PyTorch's best"]
    print("\n" + tabulate(rows, headers, floatfmt=".2f"))
    ratio = median(ratios(best, ours[1]))
    print(f"cuDNN path: {ratio:.2f}× PyTorch (target {LEAST_RATIO:.1f}×)")
    seconds = {one.name: one.seconds for one in ours + peers}
    return {"model": model, **settings, "ratio": ratio, "seconds": seconds}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=NETS, metavar="NET:BATCH")
    parser.add_argument("--gpu", type=int, default=0)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--layout", default="nchw", help="ours; PyTorch races in both")
    parser.add_argument("--launch", default="graph", choices=["graph", "eager"])
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--output", type=Path, help="a JSON file; a lost race then exits with 0")
    flags = parser.parse_args()
    if not has_pytorch():
        print("There is no PyTorch that can use a GPU.", file=sys.stderr)
        return SKIPPED_STATUS
    settings = {name: getattr(flags, name) for name in ("gpu", "precision", "layout", "launch")}
    races = [
        cudnn_over_pytorch(model, part, flags.rounds, batch=int(batch), **settings)
        for model, _, batch in (net.rpartition(":") for net in flags.nets)
        for part in ([flags.only] if flags.only else PARTS)
    ]
    if flags.output:
        flags.output.write_text(json.dumps({"races": races}))
        return 0
    return int(not all(each["ratio"] >= LEAST_RATIO for each in races))


if __name__ == "__main__":
    sys.exit(main())
