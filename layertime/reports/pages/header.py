"""What stands around the tables of any page: its title, the facts under it, and its remarks."""

from __future__ import annotations

import re
from collections.abc import Sequence

from layertime.options.engines import ENGINES, INT8, ONNX_RUNTIME, OURS, PYTORCH, RUNTIMES
from layertime.options.records import EAGER, GRAPH
from layertime.reports.document import remarks_of
from layertime.reports.pages.verdicts import wrong_mark
from layertime.results.explanation import Inspection
from layertime.results.matching import GRADIENTS
from layertime.results.result import UNKNOWN, Ceilings, NetInfo, Result
from layertime.support.units import batch_text, bytes_text, listing, number_text, plural

LIBRARY_NAMES = {"blas": "BLAS", "cuda": "CUDA", "cudnn": "cuDNN", "cupy": "CuPy", "numpy": "NumPy"}
RUNTIME_NAMES = {ONNX_RUNTIME: "ONNX Runtime", PYTORCH: "PyTorch"}
_LAUNCHES = {
    GRAPH: "graph: whole passes are replayed from CUDA graphs",
    EAGER: "eager: Python launches each kernel",
}
_FIRST_WITH_TF32 = 8.0


def title_of(result: Result) -> str:
    count = plural(result.settings.iterations, "iteration")
    if result.is_repeated:
        count += f" in {len(result.processes)} processes"
    width = f", width {result.settings.width:g}" if result.settings.width != 1 else ""
    fused = ", fused" if fused_layers(result) else ""
    net = result.net.name + partial_mark(result) + width + fused
    return f"{net}, {batch_text(result.net.batch)}, {count}{wrong_mark(result)}"


def partial_mark(result: Result) -> str:
    return " (partial net)" if result.net.skipped else ""


def fused_layers(run: Result) -> int:
    """By `-fuse`, and not by a runtime. 0 also if the net has nothing to fuse."""
    return sum(len(layer.members) for layer in run.layers) if run.settings.fuse else 0


def facts_of(result: Result, details: bool) -> list[tuple[str, str]]:
    last = {"label": result.label, "date": result.date if details else ""}
    return [
        *left_out_facts(result.net.skipped),
        *model_facts(result.net),
        *device_facts(result, details),
        *_kernel_facts([result]),
        ("engine", _engine_text(result)),
        *gpu_facts([result]),
        *fusion_facts(result.settings.fuse, [layer.members for layer in result.layers]),
        *_backward_facts([result]),
        *((name, text) for name, text in last.items() if text),
    ]


def shared_facts(labels: list[str], runs: list[Result]) -> list[tuple[str, str]]:
    facts = _shared_model_facts(labels, runs) + [("device", text) for text in _device_texts(runs)]
    facts += _kernel_facts(runs)
    # A label names only what varies, so a setting that all runs share would go unsaid.
    for name, unremarkable in {"precision": ("fp32", UNKNOWN), "layout": ("nchw", None)}.items():
        values = {getattr(run.settings, name) for run in runs}
        if len(values) == 1 and values.isdisjoint(unremarkable):
            facts.append((name, values.pop()))
    facts += gpu_facts(runs) + _shared_fusion_facts(labels, runs)
    return list(dict.fromkeys(facts + _backward_facts(runs)))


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


def _shared_model_facts(labels: list[str], runs: list[Result]) -> list[tuple[str, str]]:
    """One that not all runs share names its runs."""
    owners: dict[tuple[str, str], list[str]] = {}
    for label, run in zip(labels, runs, strict=True):
        for fact in model_facts(run.net):
            owners.setdefault(fact, []).append(label)
    return [
        (name, text if len(own) == len(runs) else f"{listing(list(dict.fromkeys(own)))}: {text}")
        for (name, text), own in owners.items()
    ]


def device_facts(result: Result, details: bool = True) -> list[tuple[str, str]]:
    facts = [("device", device_text(result.machine | ({} if details else {"numpy": None})))]
    if result.ceilings:
        facts.append(("ceilings", _ceilings_text(result.ceilings, result.ceiling_drift)))
    return facts


def device_text(machine: dict[str, object]) -> str:
    parts = [str(machine[key]) for key in ("name",) if key in machine]
    if "threads" in machine:
        parts.append(f"{machine['threads']} thread{'' if machine['threads'] == 1 else 's'}")
    parts += [f"{label} {machine[key]}" for key, label in LIBRARY_NAMES.items() if machine.get(key)]
    return f"{machine.get('device', 'unknown')}: {', '.join(parts)}".removesuffix(": ")


def _device_texts(runs: list[Result]) -> list[str]:
    """A run that never loaded cuDNN does not know its version, but is on the same card."""
    with_cudnn = {
        device_text(run.machine | {"cudnn": None}): device_text(run.machine)
        for run in runs
        if run.machine.get("cudnn")
    }
    return [with_cudnn.get(text, text) for text in (device_text(run.machine) for run in runs)]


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


def _kernel_facts(runs: list[Result]) -> list[tuple[str, str]]:
    def text(run: Result) -> str:
        runtime = run.settings.runtime
        if runtime not in RUNTIME_NAMES:
            return f"{runtime}'s own" + "; to time another runtime's, pass -runtime" * (
                runs == [run] and runtime == OURS
            )
        model = (
            "a translation that gives layertime's outputs"
            if run.settings.translated
            else "the model itself"
        )
        name = f"{RUNTIME_NAMES[runtime]} {run.machine.get(runtime, '')}".strip()
        return f"those of {name}" + (f", on {model}" if run.ceilings else "")

    return [("kernels", text(run)) for run in runs if run.settings.runtime in RUNTIMES]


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


def fusion_facts(is_on: bool, members: Sequence[Sequence[str]]) -> list[tuple[str, str]]:
    """For a header. `members` are those of each row."""
    if not is_on:
        return []
    fused = [names for names in members if names]
    if not fused:
        return [("fusion", "on, but no layers are fused")]
    layers, steps = plural(sum(map(len, fused)), "layer"), plural(len(fused), "step")
    return [("fusion", f"on: {layers} run as {steps}, named with +")]


def _shared_fusion_facts(labels: Sequence[str], runs: Sequence[Result]) -> list[tuple[str, str]]:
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


def _backward_facts(runs: list[Result]) -> list[tuple[str, str]]:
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


def remarks_of_runs(labels: list[str], runs: list[Result], general: list[str]) -> list[str]:
    """A warning names its run, unless all the runs have it."""
    everywhere = set(runs[0].warnings).intersection(*(run.warnings for run in runs)) if runs else ()
    warnings = [
        warning if warning in everywhere else f"{label}: {warning}"
        for label, run in zip(labels, runs, strict=True)
        for warning in run.warnings
    ]
    # A note on a log says "the log", and there may be several.
    notes = [
        f"{label}: {note}" if run.ceilings is None else note
        for label, run in zip(labels, runs, strict=True)
        for note in run.notes
    ]
    return remarks_of(general + warnings, notes)
