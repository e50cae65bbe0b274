"""What `explain` says about one layer: only what its kernel declared, and what was measured."""

from __future__ import annotations

from layertime.options.engines import INT8
from layertime.reports.document import (
    ABSENT,
    Document,
    Table,
    Text,
    Tile,
    giga_rate_text,
    ms_text,
    ratio,
    share_text,
)
from layertime.reports.pages.header import (
    device_facts,
    fusion_facts,
    gpu_facts,
    inference_fact,
    remarks_of_runs,
)
from layertime.reports.pages.limits import (
    about_stages,
    break_even,
    limit_sentence,
    percent,
    what_is_known,
)
from layertime.reports.pages.stages import is_worth_a_row
from layertime.reports.pages.timing import ERROR_DEFINITION, STAGE_NAMES, error_cell
from layertime.reports.pages.verdicts import speedup_cells, wrong_lines, wrong_mark
from layertime.reports.view import View
from layertime.results.explanation import Explanation
from layertime.results.limits import IN_CACHE, Stage, judge, stages_of
from layertime.results.result import Ceilings, LayerResult, Result, Timing
from layertime.results.statistics import Speedup, speedup
from layertime.results.verdicts import why_no_verdict
from layertime.support.units import bytes_text, count_text, listing, number_text, plural, shape_text

MUCH_MORE = 1.5
_GRADIENT_NAMES = {"data": "input", "parameters": "parameters"}
_FOLDED = ("BatchNorm", "BN", "Scale")
_GEMM_NOTES = {
    "regroups_gemms": "These are for one image and group, as in Caffe. The kernel joins or cuts "
    "them into BLAS calls of other sizes.",
    "gemms_by_plane": "There is one for each group and each plane of the transform, over all the "
    "tiles of the batch. The kernel may cut them into smaller BLAS calls.",
}


def layer_document(facts: Explanation, view: View) -> Document:
    run, layer = facts.runs[0], facts.layer
    assert run.ceilings is not None
    ceilings = run.ceilings.for_layer(layer)
    work = [*_about_members(layer), *_about_fixed_weights(layer, run)]
    work += [*_forward(facts), *_with_scratch(facts.layer.forward)]
    work += [*_backward(facts), *_columns(facts), *_error(layer)]
    blocks: list[Table | Text] = [Text(work), *_gemm_table(layer)]
    blocks += [_stage_table(facts, ceilings, view), *_engine_table(facts)]
    blocks.append(Text(_limit(facts, ceilings) + _best_engine(facts), headline=True))
    inputs, outputs = (", ".join(map(shape_text, each)) for each in (facts.inputs, facts.outputs))
    shapes = f"{inputs or 'nothing'} → {outputs or 'nothing'}"
    head = [*device_facts(run), *gpu_facts(facts.runs)]
    if run.net.exported_for_inference and run.backward_s is None:
        head.append(inference_fact([run.net.name]))
    head.append(("shapes", "; ".join(filter(None, [shapes, facts.geometry]))))
    if facts.params:
        params = listing([shape_text(shape) for shape in facts.params], most=8)
        head.append(("parameters", f"{params}: {layer.parameters:,} in all"))
    head += fusion_facts(run.settings.fuse, [layer.members]) if layer.members else _unfused(run)
    precision = layer.precision or run.settings.precision
    title = f"{layer.name} ({layer.type}) in {run.net.name}, timed alone in {precision}"
    if run.settings.layout == "nhwc":
        title += ", with -layout nhwc"
    return Document(title, head, blocks, remarks_of_runs(facts.labels, facts.runs, []))


def layer_tiles(facts: Explanation) -> list[Tile]:
    layer, forward = facts.layer, facts.layer.forward
    kernel = layer.engine + wrong_mark(facts.runs[0])
    tiles = [
        (ms_text(timing.mean_ms), f"ms {direction}: {kernel}") for direction, timing in layer.passes
    ]
    if forward.flops and forward.bytes:
        tiles.append((number_text(forward.flops / forward.bytes), "FLOPs a byte, forward"))
    return tiles


def _unfused(run: Result) -> list[tuple[str, str]]:
    return [("fusion", "on, but this layer is fused with no other")] if run.settings.fuse else []


def _about_members(layer: LayerResult) -> list[str]:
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


def _about_fixed_weights(layer: LayerResult, run: Result) -> list[str]:
    stages = layer.forward.stage_work
    if run.settings.fuse and "input_transform" in stages and "weight_transform" not in stages:
        return ["Its weights are transformed once, before timing starts."]
    return []


def _forward(facts: Explanation) -> list[str]:
    flops, moved = facts.layer.forward.flops, facts.layer.forward.bytes
    if not moved:
        return ["Forward has nothing to do."]
    if "uncounted" in facts.layer.traits:
        return [f"Forward reads or writes at least {bytes_text(moved)}. Its FLOPs are not known."]
    if not flops:
        return [f"Forward does no arithmetic, and reads or writes {bytes_text(moved)}."]
    amount = f"Forward does about {count_text(flops)} FLOPs"
    if facts.macs and facts.layer.members:
        amount = (
            f"With the direct algorithm's {count_text(facts.macs)} MACs, its layers come to "
            f"{count_text(flops)} FLOPs"
        )
    elif facts.macs:
        is_direct = facts.layer.forward.executed_flops == flops
        start = "Forward" if is_direct else "By the direct algorithm, forward"
        amount = f"{start} does {count_text(facts.macs)} MACs, or {count_text(flops)} FLOPs,"
    return [
        f"{amount} on {bytes_text(moved)}: {number_text(flops / moved)} FLOPs a byte. "
        f"This device breaks even at {break_even(facts.runs[0], [facts.layer])}."
    ]


def _with_scratch(forward: Timing) -> list[str]:
    """The stages also pass data to each other, which can be most of the traffic."""
    moved = sum(work.bytes for work in forward.stage_work.values())
    if not forward.executed_flops or not moved > MUCH_MORE * (forward.bytes or 0):
        return []
    return [
        f"Its stages, with their scratch, move {bytes_text(moved)}: "
        f"{number_text(forward.executed_flops / moved)} executed FLOPs a byte."
    ]


def _backward(facts: Explanation) -> list[str]:
    forward, backward = facts.layer.forward, facts.layer.backward
    if backward is None:
        return ["Backward does not run."]
    if not backward.bytes:
        return ["Backward has nothing to do."]
    names = [_GRADIENT_NAMES.get(name, name) for name in facts.layer.gradients or []]
    if facts.frozen_parameters:
        names = [name.replace("parameters", "unfrozen parameters") for name in names]
    line = f"Backward computes gradients for its {listing(names)}" if names else "Backward runs"
    multiples = []
    if forward.flops and backward.flops:
        multiples.append(f"{number_text(backward.flops / forward.flops, 2)}× the FLOPs")
    if forward.bytes and forward.mean_ms:
        multiples.append(f"{number_text(backward.mean_ms / forward.mean_ms, 2)}× the time")
    return [f"{line}, with {listing(multiples)} of forward." if multiples else f"{line}."]


def _columns(facts: Explanation) -> list[str]:
    if not facts.column_bytes or not facts.input_bytes:
        return []
    columns, source = bytes_text(facts.column_bytes), bytes_text(facts.input_bytes)
    factor = facts.column_bytes / facts.input_bytes
    is_int8 = facts.layer.precision == INT8
    read = "8-bit input" if is_int8 else "input"
    if facts.forward_copy == "im2col" and factor > 1:
        return [f"im2col inflates the {read} {_times(factor)}, from {source} to {columns}."]
    if facts.forward_copy == "im2col":
        return [f"im2col copies {columns}, which is {percent(factor)} of the {read}'s size."]
    if facts.forward_copy == "col2im":
        return [f"Forward's product gives {columns} of columns, which col2im adds into the output."]
    if facts.forward_copy != "none":
        return []
    stages = {name for timing in facts.layer.timings for name in timing.stage_work}
    outcome = (
        "nothing is copied"
        if stages.isdisjoint(("im2col", "reorder"))
        else "forward copies nothing"
    )
    if is_int8:
        outcome = "there is no im2col stage"
    return [f"With a 1×1 kernel a map is its own im2col matrix (inflated 1.0×), so {outcome}."]


def _error(layer: LayerResult) -> list[str]:
    if layer.precision != INT8:
        return []
    error = error_cell(layer.error_against_fp32)
    return [f"Against fp32, the error of its output is {error} ({ERROR_DEFINITION})."]


def _times(factor: float) -> str:
    return f"{factor:.1f}×" if factor >= 1.1 else f"{factor:.3f}×"


def _gemm_table(layer: LayerResult) -> list[Table | Text]:
    gemms = [
        g for timing in layer.timings for work in timing.stage_work.values() for g in work.gemms
    ]
    if not gemms:
        return []
    rows = [[g.purpose, *(f"{size:,}" for size in (g.m, g.n, g.k, g.count))] for g in gemms]
    table = Table("", ["GEMM, (M×K)·(K×N)", "M", "N", "K", "times"], rows)
    return [table, *(Text([note]) for trait, note in _GEMM_NOTES.items() if trait in layer.traits)]


def _stage_table(facts: Explanation, ceilings: Ceilings, view: View) -> Table:
    layer = facts.layer
    judgement = judge([layer], facts.runs[0])
    parts: list[tuple[float, str, str, Stage | None]] = []
    for direction, timing in layer.passes:
        stages = {stage.name: stage for stage in stages_of(timing, ceilings)}
        times = timing.stages_ms | {name: stage.ms for name, stage in stages.items()}
        for name, ms in times.items():
            if is_worth_a_row(name, ms, timing):
                parts.append((ms, direction, STAGE_NAMES.get(name, name), stages.get(name)))
    if waiting := judgement.shares["launch"]:
        parts.append((waiting * judgement.ms, "", "waiting for Python", None))
    if view.top and len(parts) > view.top:
        parts.sort(key=lambda part: -part[0])
        rest = [ms for ms, *_ in parts[view.top :]]
        parts[view.top :] = [(sum(rest), "", plural(len(rest), "other stage"), None)]
    rows = [
        [
            direction,
            name,
            ms_text(ms),
            share_text(ratio(ms, judgement.ms)),
            *_against_ceiling(stage),
        ]
        for ms, direction, name, stage in parts
    ]
    headers = ["pass", f"stage ({layer.engine})", "ms", "share", "rate", ""]
    return Table("", headers, rows, (0, 1, 5), drop_order=("", "rate"))


def _against_ceiling(stage: Stage | None) -> list[str]:
    if stage is None or stage.bound is None or not stage.ms:
        return [ABSENT, ""]
    flops = f"{giga_rate_text(stage.work.flops, stage.ms)} GFLOP/s"
    if stage.work.may_execute_fewer:
        return [flops, "counting the direct algorithm's FLOPs"]
    if stage.bound == "compute":
        return [flops, f"{percent(stage.share)} of the GEMM ceiling"]
    cached = ", as data in cache can reach" if stage.share > IN_CACHE else ""
    rate = f"{giga_rate_text(stage.work.bytes, stage.ms)} GB/s"
    return [rate, f"{percent(stage.share)} of the memory ceiling{cached}"]


def _limit(facts: Explanation, ceilings: Ceilings) -> list[str]:
    layer = facts.layer
    if not layer.bytes:
        return [f"There is no work to limit: its {ms_text(layer.mean_ms)} ms are an empty call."]
    judgement = judge([layer], facts.runs[0])
    lines = [limit_sentence(judgement), *about_stages(layer, ceilings)]
    if judgement.shares["launch"]:
        lines.append(
            "That is when it runs alone. In a net, layers queued before it can hide the wait."
        )
    if judgement.limit is None and (known := what_is_known(layer, ceilings)):
        lines.append(" ".join(known))
    return lines


def _engine_table(facts: Explanation) -> list[Table]:
    if len(facts.runs) == 1 and not facts.fallbacks:
        return []
    rows = []
    for run in facts.runs:
        layer = run.layers[-1]
        # Why another engine refused the layer is not about this one; a warning says it.
        how = next((text for key, text in layer.details.items() if not key.startswith("not_")), "")
        executed = "unknown" if layer.executed_flops is None else count_text(layer.executed_flops)
        forward = ms_text(layer.forward.mean_ms)
        backward = ms_text(layer.backward.mean_ms if layer.backward else None)
        gain = ["", "", ""]
        if layer is not facts.layer:
            gain = speedup_cells(_gain(facts, run))
        gain[-1] = why_no_verdict(run) or gain[-1]
        rows.append([layer.engine, how, executed, forward, backward, *gain])
    for engine, other in facts.fallbacks.items():
        rows.append([engine, f"leaves it to {other}", "", "", "", "", "", ""])
    headers = ["engine", "how", "FLOPs executed", "forward ms", "backward ms"]
    headers += ["speed-up", "95% interval", "verdict"]
    return [Table("", headers, rows, (0, 1, 7), drop_order=("95% interval", "FLOPs executed"))]


def _gain(facts: Explanation, run: Result) -> Speedup:
    """A row is named after the kernel that really ran, so each run is judged without a race."""
    if why_no_verdict(run) or why_no_verdict(facts.runs[0]):
        return Speedup()
    return speedup(facts.layer.samples_ms, run.layers[-1].samples_ms, paired=True)


def _best_engine(facts: Explanation) -> list[str]:
    wrong = wrong_lines(facts.labels, facts.runs)
    rivals = [run for run in facts.runs[1:] if not why_no_verdict(run)]
    return wrong + (_best_of(facts, rivals) if rivals and not why_no_verdict(facts.runs[0]) else [])


def _best_of(facts: Explanation, rivals: list[Result]) -> list[str]:
    own, others = facts.layer, [run.layers[-1] for run in rivals]
    gains = [_gain(facts, run) for run in rivals]
    if any(gain.low is None for gain in gains):
        return ["There are too few samples to tell whether another engine is faster."]
    faster = [other for other, gain in zip(others, gains, strict=True) if gain.verdict == "faster"]
    if not faster:
        return [f"No other engine is clearly faster than {own.engine} here."]
    best = min(faster, key=lambda layer: layer.mean_ms)
    line = f"{best.engine} takes {percent(best.mean_ms / own.mean_ms)} of the time of {own.engine}"
    if best.executed_flops and own.executed_flops:
        line += f", and executes {percent(best.executed_flops / own.executed_flops)} of its FLOPs"
    return [f"{line}."]
