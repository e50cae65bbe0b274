"""A run's title, and the facts that stand under it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from layertime.options.engines import ENGINES, INT8
from layertime.options.records import EAGER, GRAPH
from layertime.reports.document import ABSENT, Table, Text, ms_text
from layertime.reports.view import EVERY_ROW, View
from layertime.results.comparison import Comparison
from layertime.results.explanation import Inspection
from layertime.results.matching import GRADIENTS
from layertime.results.result import UNKNOWN, Ceilings, LayerResult, NetInfo, Result
from layertime.results.sweep import Sweep
from layertime.results.verdicts import RAN_EAGERLY, TOOK_NO_LAYER
from layertime.support.units import batch_text, bytes_text, listing, number_text, plural

_FOLDED = ("BatchNorm", "BN", "Scale")


def fusion_facts(is_on: bool, members: Sequence[Sequence[str]]) -> list[tuple[str, str]]:
    """For a header. `members` are those of each row."""
    if not is_on:
        return []
    fused = [names for names in members if names]
    if not fused:
        return [("fusion", "on, but no layers are fused")]
    layers, steps = plural(sum(map(len, fused)), "layer"), plural(len(fused), "step")
    return [("fusion", f"on: {layers} run as {steps}, named with +")]


def fused_layers(run: Result) -> int:
    """0 also under `-fuse`, if the net has nothing to fuse."""
    return sum(len(layer.members) for layer in run.layers)


def fused_mark(run: Result) -> str:
    return ", fused" if fused_layers(run) else ""


def shared_fusion_facts(labels: Sequence[str], runs: Sequence[Result]) -> list[tuple[str, str]]:
    """For the header of several runs. A sweep's labels repeat."""
    pairs = list(zip(labels, runs, strict=True))
    on = list(dict.fromkeys(label for label, run in pairs if run.settings.fuse))
    off = list(dict.fromkeys(label for label, run in pairs if not run.settings.fuse))
    if not on:
        return []
    text = f"on in {listing(on)}" if off else "on"
    if not any(map(fused_layers, runs)):
        text += ", but no layers are fused"
    return [("fusion", f"{text}; off in {listing(off)}" if off else text)]


def about_fixed_weights(layer: LayerResult, run: Result) -> list[str]:
    stages = layer.forward.stage_work
    if run.settings.fuse and "input_transform" in stages and "weight_transform" not in stages:
        return ["Its weights are transformed once, before timing starts."]
    return []


def about_members(layer: LayerResult) -> list[str]:
    """What becomes of each layer of a fused row."""
    kinds = layer.type.split("+")
    if len(kinds) != len(layer.members):
        return []
    lines = [f"It runs {listing(layer.members, most=len(kinds))} as one step."]
    if "Convolution" not in kinds[0]:
        return lines
    later = list(zip(layer.members, kinds, strict=True))[1:]
    if folded := [name for name, kind in later if kind in _FOLDED]:
        lines.append(
            f"{listing(folded)} {'are' if folded[1:] else 'is'} folded into the weights and the "
            "bias before timing starts. That arithmetic is counted below, but not executed."
        )
    if applied := [name for name, kind in later if kind not in _FOLDED]:
        stage = "The epilogue stage" if "epilogue" in layer.forward.stage_samples_ms else "It then"
        lines.append(f"{stage} applies {listing(applied)} to the convolution's output, in place.")
    return lines


def wrong_lines(labels: Sequence[str], runs: Sequence[Result]) -> list[str]:
    """One for each such run."""
    lines = []
    for label, run in zip(labels, runs, strict=True):
        if not run.wrong_layers:
            continue
        first, others = run.wrong_layers[0], [each.layer for each in run.wrong_layers[1:]]
        fault = "is not finite"
        if first.error is not None:
            fault = (
                f"is off by {first.error:.1e} of its largest value, "
                f"where {first.tolerance:.0e} is allowed"
            )
        also = f" It is also wrong in {listing(others)}." if others else ""
        lines.append(
            f"{label} computes wrong results, so it gets no verdict: the {first.array} of "
            f"{first.layer} {fault}.{also}"
        )
    return lines


def wrong_mark(*runs: Result) -> str:
    return " (wrong results)" if any(run.wrong_layers for run in runs) else ""


def no_verdict_lines(labels: Sequence[str], race: Comparison | Sweep) -> list[str]:
    lines = wrong_lines(labels, race.runs)
    for label, run in zip(labels, race.runs, strict=True):
        reason, engine = race.why_no_verdict(run), run.settings.conv
        if reason == TOOK_NO_LAYER:
            place = "" if label == engine else f" in {label}"
            lines.append(
                f"{engine} took no layer{place}: other kernels ran, and it gets no verdict."
            )
        elif reason == RAN_EAGERLY:
            lines.append(f"{label} ran eagerly, so it gets no verdict.")
    return lines


def run_mark(reason: str) -> str:
    return f" ({reason})" if reason else ""


LIBRARY_NAMES = {"blas": "BLAS", "cuda": "CUDA", "cudnn": "cuDNN", "cupy": "CuPy", "numpy": "NumPy"}
_LAUNCHES = {
    GRAPH: "graph: whole passes are replayed from CUDA graphs",
    EAGER: "eager: Python launches each kernel",
}
_FIRST_WITH_TF32 = 8.0


def partial_mark(result: Result) -> str:
    return " (partial net)" if result.net.skipped else ""


def title_of(result: Result) -> str:
    count = plural(result.settings.iterations, "iteration")
    if result.is_repeated:
        count += f" in {len(result.processes)} processes"
    width = f", width {result.settings.width:g}" if result.settings.width != 1 else ""
    net = result.net.name + partial_mark(result) + width + fused_mark(result)
    return f"{net}, {batch_text(result.net.batch)}, {count}{wrong_mark(result)}"


def device_text(machine: dict[str, object]) -> str:
    parts = [str(machine[key]) for key in ("name",) if key in machine]
    if "threads" in machine:
        parts.append(f"{machine['threads']} thread{'' if machine['threads'] == 1 else 's'}")
    parts += [f"{label} {machine[key]}" for key, label in LIBRARY_NAMES.items() if machine.get(key)]
    return f"{machine.get('device', 'unknown')}: {', '.join(parts)}".removesuffix(": ")


def device_texts(runs: list[Result]) -> list[str]:
    """A run that never loaded cuDNN does not know its version, but is on the same card."""
    with_cudnn = {
        device_text(run.machine | {"cudnn": None}): device_text(run.machine)
        for run in runs
        if run.machine.get("cudnn")
    }
    return [with_cudnn.get(text, text) for text in (device_text(run.machine) for run in runs)]


def device_facts(result: Result) -> list[tuple[str, str]]:
    facts = [("device", device_text(result.machine))]
    if result.ceilings:
        facts.append(("ceilings", _ceilings_text(result.ceilings, result.ceiling_drift)))
    return facts


def gpu_facts(runs: list[Result]) -> list[tuple[str, str]]:
    """How a card was driven, and what a reader would otherwise take for its best speed."""
    on_gpu = [run for run in runs if run.settings.launch]
    launches = [run.settings for run in on_gpu if run.settings.why_eager]
    facts = [("launch", f"eager, because {settings.why_eager}") for settings in launches[:1]]
    if not facts and len(ways := {run.settings.launch or "" for run in on_gpu}) == 1:
        facts += [("launch", _LAUNCHES.get(way, way)) for way in ways]
    if any(map(_leaves_tensor_cores_idle, on_gpu)):
        text = "strict, so tensor cores are idle; PyTorch's convolutions default to -precision tf32"
        facts.append(("fp32", text))
    if any((x.engine, x.precision) == ("cudnn", INT8) for run in on_gpu for x in run.layers):
        facts.append(("int8", "cuDNN's int8 with fp32 output, which is not its fastest form"))
    return facts


def _leaves_tensor_cores_idle(run: Result) -> bool:
    capability = re.fullmatch(r"\d+\.\d+", str(run.machine.get("compute_capability")))
    has_tf32 = capability is not None and float(capability[0]) >= _FIRST_WITH_TF32
    return has_tf32 and run.settings.precision == "fp32"


def _engine_text(result: Result) -> str:
    precision = result.settings.precision
    if precision in (UNKNOWN, "mixed"):
        precision += " precision"
    parts = [result.settings.conv, precision]
    if result.settings.layout:
        parts.append(result.settings.layout)
    workspace = result.machine.get("workspace_bytes")
    engines = [ENGINES[layer.engine] for layer in result.layers if layer.engine in ENGINES]
    if isinstance(workspace, int) and any(engine.takes_workspace for engine in engines):
        parts.append(f"cuDNN workspace up to {bytes_text(workspace)}")
    if result.net.memory_bytes:
        parts.append(f"about {bytes_text(result.net.memory_bytes)} of memory")
    return ", ".join(parts)


def left_out_facts(skipped: list[str]) -> list[tuple[str, str]]:
    if not skipped:
        return []
    return [("left out", f"{plural(len(skipped), 'layer')}: {listing(skipped, most=8)}")]


def model_facts(net: NetInfo | Inspection) -> list[tuple[str, str]]:
    """Its weights' precision, and its batch unless that is the first axis."""
    facts = [("weights", f"stored in {net.stored_precision}")] if net.stored_precision else []
    if net.batch is None:
        text = "can't be told, so there is no images/s; to state it, pass -batch-axis N or none"
        facts.append(("batch", text))
    elif net.batch_axis:
        facts.append(("batch", f"axis {net.batch_axis} of the first input"))
    elif net.batch_axis is None and net.batch == 1:
        facts.append(("batch", "the input is one image, with no batch axis"))
    return facts


def facts_of(result: Result) -> list[tuple[str, str]]:
    return [
        *left_out_facts(result.net.skipped),
        *model_facts(result.net),
        *device_facts(result),
        ("engine", _engine_text(result)),
        *gpu_facts([result]),
        *fusion_facts(result.settings.fuse, [layer.members for layer in result.layers]),
        *backward_facts([result]),
        *((name, text) for name, text in (("label", result.label), ("date", result.date)) if text),
    ]


def _ceilings_text(ceilings: Ceilings, drift: dict[str, float] | None) -> str:
    gemm = f"GEMM {number_text(ceilings.gemm_flops_per_s / 1e9)} GFLOP/s"
    memory = f"memory {number_text(ceilings.memory_bytes_per_s / 1e9)} GB/s"
    in_fp32 = ""
    if ceilings.fp32_gemm_flops_per_s:
        gemm = f"int8 {gemm}"
        in_fp32 = f"; fp32 GEMM {number_text(ceilings.fp32_gemm_flops_per_s / 1e9)} GFLOP/s"
    if drift is None:
        return f"{gemm} and {memory}, measured before the run{in_fp32}"
    return (
        f"{gemm} and {memory}, the best of before and after the run "
        f"(drift {round(100 * drift['gemm']):+}% and {round(100 * drift['memory']):+}%){in_fp32}"
    )


def backward_facts(runs: list[Result]) -> list[tuple[str, str]]:
    facts = [("backward", text) for text in dict.fromkeys(map(_backward_text, runs))]
    exports = [run for run in runs if run.net.exported_for_inference and run.backward_s is None]
    if names := list(dict.fromkeys(run.net.name for run in exports)):
        facts.append(inference_fact(names))
    return facts


def inference_fact(names: list[str]) -> tuple[str, str]:
    subject = f"{listing(names)} {'were' if names[1:] else 'was'}"
    return "mode", f"forward only: {subject} exported for inference; -backward full times training"


def _backward_text(result: Result) -> str:
    settings = result.settings
    meaning = GRADIENTS.get(settings.gradients, settings.gradients)
    if settings.gradients == "all":
        meaning = "all the gradients that training needs"
    if settings.gradients == UNKNOWN:
        meaning += " (the log does not say)"
    if result.backward_s is None:
        meaning += ", so backward did not run"
    if settings.gradients == "parameters":
        meaning += ", as in `caffe time` on a net without a loss"
    return f"{settings.backward}: {meaning}; phase {settings.phase}"


DEFINITION = "the largest difference over the largest value, in a sample"


def error_cell(error: float | None) -> str:
    if error is None:
        return "not finite"
    return f"{error:.1e}" if error else "0"


def int8_table(result: Result, view: View = EVERY_ROW) -> list[Table]:
    """Every convolution and inner product, whether or not it ran in int8."""
    rows = []
    asked = [layer for layer in result.layers if layer.precision == INT8 or layer.why_not_int8]
    for layer in View(view.top).layers(asked):  # errors cannot be summed
        if layer.precision == INT8:
            stages = layer.forward.stages_ms
            product = stages.get("gemm", stages.get("convolution"))
            times = map(ms_text, (stages.get("quantize"), product, stages.get("dequantize")))
            rows.append([layer.name, INT8, *times, error_cell(layer.error_against_fp32)])
        else:
            rows.append([layer.name, layer.precision, *[ABSENT] * 4])
    headers = ["layer", "precision", "quantize", "product", "dequantize", "error"]
    title = "int8 stages in ms, and the error against fp32 up to each layer"
    return [Table(title, headers, rows, (0, 1), drop_order=("product",))] if rows else []


def error_text(result: Result) -> list[Text]:
    errors = [f"{error_cell(error)} in {name}" for name, error in result.output_errors.items()]
    if not errors:
        return []
    return [Text([f"Against fp32, the error is {listing(errors, most=8)} ({DEFINITION})."])]
