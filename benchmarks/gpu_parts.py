"""What `gpu_report.py` runs, in order, and what it makes of the results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SKIPPED_STATUS = 77  # of a part that finds that it cannot run here
LEAST_RATIO, LEAST_GEMM_SHARE, MOST_GAP = 1.0, 0.6, 0.1
ENGINES = ("im2col", "cudnn")
BATCHES = {"caffenet": 128, "resnet20": 128, "resnet50": 32}
SMALL_SIDES = {"caffenet": 67, "resnet20": 8, "resnet50": 32}
Json = dict[str, Any]


@dataclass
class Part:
    name: str
    words: list[str]  # for Python; the name of a file for the result follows them
    headline: Callable[[Json], str]
    lacks: str = ""  # what this machine would need to run it
    eager_flag: str = ""  # if it captures graphs

    def eagerly(self) -> Part:
        """So that a fault in the graphs does not cost every time in the report."""
        *words, output = (word for word in self.words if not word.startswith("-launch="))
        return Part(f"{self.name}-eager", [*words, self.eager_flag, output], self.headline)


def device_part(module: str, gpu: int) -> Part:
    return Part("device", ["-m", module, "device_query", f"-gpu={gpu}", "-output"], _device)


def parts_for(device: Json | None, module: str, gpu: int, small: bool) -> list[Part]:
    """`device` is the result of the first part. Without one, everything is tried."""
    no_cudnn = "cuDNN does not load" if device and device["problems"] else ""
    engines = ENGINES[:1] if no_cudnn else ENGINES

    def part(name: str, line: str, headline: Callable[[Json], str], lacks: str = "") -> Part:
        words = ["-m", module, *line.split(), f"-gpu={gpu}", "-output"]
        return Part(name, words, headline, lacks, "" if headline is _checks else "-launch=eager")

    def lacking(precision: str) -> str:
        return "" if not device or precision in device["precisions"] else f"no {precision} here"

    def net(model: str, iterations: int) -> str:
        if not small:
            return f"-model {model} -batch {BATCHES[model]} -iterations {iterations}"
        side = SMALL_SIDES[model]
        return f"-model {model} -shape data=1,3,{side},{side} -width 0.125 -iterations 3"

    def caffenet_in(precision: str, more: str = "") -> Part:
        command = "compare" if engines[1:] else "time"
        line = f"{command} {net('caffenet', 20)} {each_engine} -precision {precision} -layout nhwc"
        return part(f"caffenet-{precision}", f"{line} {more}", _runs, lacking(precision))

    def launches(model: str) -> Part:
        line = f"compare {net(model, 10)} {each_engine} -launch=eager,graph"
        return part(f"{model}-launch", line, _runs)

    def check(name: str, precision: str, more: str = "") -> Part:
        line = f"check -precision {precision} {more} {each_engine if no_cudnn else ''}"
        return part(f"check-{name}", line, _checks, lacking(precision))

    def race(what: str) -> Part:
        script, batch = Path(__file__).with_name("gpu.py"), 1 if small else BATCHES["caffenet"]
        line = f"caffenet:{batch} --gpu {gpu} --only {what} --rounds 5 --output"
        words = [str(script.resolve()), *line.split()]
        return Part(f"pytorch-{what}", words, _race, no_cudnn, "--launch=eager")

    each_engine, headline = f"-conv {','.join(engines)}", f"time {net('caffenet', 50)}"
    return [
        part("caffenet-im2col", f"{headline} -conv im2col", _formula),
        part("caffenet-cudnn", f"{headline} -conv cudnn", _formula, no_cudnn),
        check("main", "fp32", "-layout nchw"),
        race("convolutions"),
        race("whole"),
        launches("resnet20"),
        launches("resnet50"),
        caffenet_in("fp16"),
        caffenet_in("int8", "-inference"),
        check("nhwc", "fp32", "-layout nhwc"),
        *(check(precision, precision) for precision in ("fp16", "int8", "tf32", "fp64")),
    ]


def _device(found: Json) -> str:
    machine = found["machine"]
    return f"{machine['name']}, CUDA {machine['cuda']}, cuDNN {machine['cudnn'] or 'absent'}"


def _formula(run: Json) -> str:
    images, rate = (
        run["net"]["batch"] * run["settings"]["iterations"],
        run["totals"]["images_per_s"],
    )
    return f"{images} / (Tf + Tb) = {rate:.1f} images/s, launch {run['settings']['launch']}"


def _runs(found: Json) -> str:
    runs = found.get("runs", [found])
    labels = found.get("labels", [runs[0]["settings"]["conv"]])
    times = [f"{label} {_whole_ms(run):.2f}" for label, run in zip(labels, runs, strict=True)]
    return f"ms an iteration: {', '.join(times)}"


def _checks(found: Json) -> str:
    return f"{len(found['checks'])} checks and {len(found['timers'])} tests of the timers"


def _race(found: Json) -> str:
    return ", ".join(f"cuDNN path {race['ratio']:.2f}× PyTorch" for race in found["races"])


def _whole_ms(run: Json) -> float:
    totals = run["totals"]
    return 1e3 * (totals["forward_s"] + (totals["backward_s"] or 0)) / run["settings"]["iterations"]


def _passes(run: Json, engine: str | None = None) -> list[Json]:
    layers = [layer for layer in run["layers"] if engine in (None, layer["engine"])]
    return [layer[way] for layer in layers for way in ("forward", "backward") if layer[way]]


def gemm_share(run: Json) -> float:
    """The rate of im2col's GEMM stages over the measured GEMM ceiling."""
    passes = _passes(run, "im2col")
    ms = sum(ms for one in passes for stage, ms in one["stages_ms"].items() if "gemm" in stage)
    return 1e3 * sum(one["flops"] for one in passes) / ms / run["ceilings"]["gemm_flops_per_s"]


def targets(results: dict[str, Json]) -> list[str]:
    """A line for each, from the parts that passed."""

    def line(what: str, part: str, judge: Callable[[Json], tuple[str, bool]]) -> str:
        if not results.get(part):
            return f"Target not measured: {what}."
        figure, is_met = judge(results[part])
        return f"Target {'met' if is_met else 'MISSED'}: {what}: {figure}."

    def of_race(found: Json) -> tuple[str, bool]:
        ratio = found["races"][0]["ratio"]
        return f"{ratio:.2f}×", ratio >= LEAST_RATIO

    def of_gemms(run: Json) -> tuple[str, bool]:
        return f"{gemm_share(run):.0%}", gemm_share(run) >= LEAST_GEMM_SHARE

    def of_layers(run: Json) -> tuple[str, bool]:
        gap = sum(one["mean_ms"] for one in _passes(run)) / _whole_ms(run) - 1
        return f"{gap:+.1%}", abs(gap) <= MOST_GAP

    race = f"cuDNN at {LEAST_RATIO}× PyTorch on CaffeNet's convolutions"
    layers = f"CaffeNet's layers sum to within {MOST_GAP:.0%} of Tf + Tb under"
    return [
        line(race, "pytorch-convolutions", of_race),
        line(
            f"im2col's GEMMs at {LEAST_GEMM_SHARE:.0%} of the ceiling", "caffenet-im2col", of_gemms
        ),
        *(line(f"{layers} {engine}", f"caffenet-{engine}", of_layers) for engine in ENGINES),
    ]
