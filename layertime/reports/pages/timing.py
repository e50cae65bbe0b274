"""What `time` says below its header: the tables and the totals."""

from __future__ import annotations

from collections import Counter, defaultdict
from statistics import fmean, median

from layertime.options.engines import DEFAULT_ENGINE, INT8, OURS, RUNTIMES
from layertime.reports.document import (
    ABSENT,
    LINE,
    Document,
    Table,
    Text,
    Tile,
    bar,
    giga_rate_text,
    ms_text,
    output_text,
    ratio,
    remarks_of,
    share_text,
)
from layertime.reports.pages.header import facts_of, partial_mark, title_of
from layertime.reports.pages.verdicts import wrong_mark
from layertime.reports.view import Row, View, summed
from layertime.results.result import OUT_OF_TIME, LayerResult, Result
from layertime.results.statistics import estimate, spread, student_t
from layertime.results.sweep import throughput
from layertime.support.units import listing, number_text, plural

# In the order in which they are shown.
STAGE_NAMES = {
    "quantize": "quantize",
    "im2col": "im2col",
    "pad": "pad",
    "reorder": "reorder",
    "input_transform": "input transform",
    "weight_transform": "weight transform",
    "gemm": "GEMM",
    "weight_gemm": "dW GEMM",
    "data_gemm": "dX GEMM",
    "direct": "direct",
    "convolution": "convolution",
    "weight_gradient": "dW",
    "data_gradient": "dX",
    "output_transform": "output transform",
    "col2im": "col2im",
    "dequantize": "dequantize",
    "bias": "bias",
    "epilogue": "epilogue",
    "wait": "wait",
}
_FAMILIES = {"gemm": "GEMM", "transform": "transforms"}  # of stages, by their last word
MOST_NAMED = 4  # types on one line, and stages of each
GAP_WORTH_SAYING = 0.1  # of the whole net's time
_NOT_ENGINES = ("", "none", "tuned", "plain", "plugin", *RUNTIMES)
ERROR_DEFINITION = "the largest difference over the largest value, in a sample"


def timing_document(result: Result, view: View) -> Document:
    view = view.for_net(len(result.layers))
    blocks: list[Table | Text] = [_layer_table(result, view), *view.legend]
    facts = facts_of(result, view.details)
    if view.details:
        blocks += [*_stage_tables(result, view), *_engine_table(result, view)]
        blocks += [*_int8_table(result, view), _type_table(result)]
    else:
        facts = [fact for fact in facts if fact[0] != "ceilings"] + engine_facts(result)
    blocks += [*_accounting(result, view.details), *error_text(result), _answer(result, view)]
    return Document(title_of(result), facts, blocks, remarks_of(result.warnings, result.notes))


def timing_tiles(result: Result) -> list[Tile]:
    rates = {
        "images/s forward + backward": result.images_per_s,
        "images/s forward": result.forward_images_per_s,
    }
    tiles = [(number_text(rate), meaning) for meaning, rate in rates.items() if rate]
    tiles.append((ms_text(result.mean_ms), "ms an iteration"))
    mark = partial_mark(result) + wrong_mark(result)
    return [(value, meaning + mark) for value, meaning in tiles]


def speed_tile(label: str, run: Result) -> Tile:
    name = label + partial_mark(run)
    if rate := throughput(run):
        return number_text(rate), f"{'' if run.images_per_s else 'forward '}images/s: {name}"
    return ms_text(run.mean_ms), f"ms an iteration: {name}"


def _times(layers: list[LayerResult], result: Result) -> list[str]:
    backward = [layer.backward.mean_ms for layer in layers if layer.backward]
    forward = ms_text(sum(layer.forward.mean_ms for layer in layers))
    if backward:
        return [forward, ms_text(sum(backward))]
    return [forward, ABSENT if result.backward_s is None else "skipped"]


def _layer_table(result: Result, view: View) -> Table:
    shown = view.layer_rows(result.layers)
    layers = list(map(summed, shown))
    total, largest = sum(x.mean_ms for x in layers), max(x.mean_ms for x in layers)

    def roofline(row: Row[LayerResult]) -> float | None:
        """Each layer has its own limit: arithmetic for one, and memory for the next."""
        if not (result.ceilings and row.items[0].type) or row.is_rest:
            return None
        shares = [(result.ceilings.for_layer(x).share(*x.timings), x.mean_ms) for x in row.items]
        limit = sum((share or 0) * ms for share, ms in shares)
        return ratio(limit, sum(ms for _, ms in shares)) if limit else None

    rows = [
        [
            layer.name,
            layer.type,
            output_text(layer.shape),
            *_times([layer], result),
            share_text(spread(layer.samples_ms) if layer.bytes else None),
            share_text(ratio(layer.mean_ms, total), 1),
            bar(ratio(layer.mean_ms, largest) or 0),
            giga_rate_text(layer.flops, layer.mean_ms),
            share_text(roofline(row)),
        ]
        for row, layer in zip(shown, layers, strict=True)
    ]
    flops = sum(layer.flops for layer in result.layers)
    footer = [f"sum{partial_mark(result)}", "", "", *_times(result.layers, result), "", "", ""]
    headers = ["layer", "type", "output", "forward ms", "backward ms", "spread", "share", ""]
    return Table(
        "",
        [*headers, "GFLOP/s", "roofline"],
        rows,
        left=(0, 1, 2, 7),
        footer=[[*footer, giga_rate_text(flops, total), ""]],
        drop_order=("", "roofline", "spread", "output", "GFLOP/s", "type"),
    )


def _convolutions(result: Result) -> list[LayerResult]:
    return [layer for layer in result.layers if layer.engine not in _NOT_ENGINES]


def stages_in(layers: list[LayerResult]) -> list[str]:
    seen = {stage for layer in layers for t in layer.timings for stage in t.stage_samples_ms}
    return [stage for stage in STAGE_NAMES if stage in seen] + sorted(seen - STAGE_NAMES.keys())


def _stage_tables(result: Result, view: View) -> list[Table]:
    tables = []
    for engine in dict.fromkeys(layer.engine for layer in _convolutions(result)):
        layers = view.layers([layer for layer in result.layers if layer.engine == engine])
        stages, rows = stages_in(layers), []
        for layer in layers:
            for direction, timing in layer.passes:
                means = timing.stages_ms
                covered = share_text(ratio(sum(means.values()), timing.mean_ms))
                rows.append(
                    [layer.name, direction, *(ms_text(means.get(s)) for s in stages), covered]
                )
        timings = [timing for layer in layers for timing in layer.timings]
        whole = sum(timing.mean_ms for timing in timings)
        sums = [sum(timing.stages_ms.get(stage, 0) for timing in timings) for stage in stages]
        shares = [share_text(ratio(part, whole)) for part in (*sums, sum(sums))]
        headers = ["layer", "pass", *(STAGE_NAMES.get(stage, stage) for stage in stages), "covered"]
        title = f"Convolution stages under {engine}, in ms"
        footer, drop_order = [["share", "", *shares]], ("covered", "wait", "bias", "pad", "reorder")
        tables.append(Table(title, headers, rows, (0, 1), footer, drop_order=drop_order))
    return tables


def engine_facts(result: Result) -> list[tuple[str, str]]:
    """In place of their table, since no engine may stand in for another unsaid."""
    names: dict[str, list[str]] = {}
    for layer in _convolutions(result):
        names.setdefault(layer.engine, []).append(layer.name)
    if names.keys() <= {result.settings.conv}:
        return []
    each = [
        f"{engine} in {listing(own) if len(own) <= 2 else plural(len(own), 'layer')}"
        for engine, own in names.items()
    ]
    return [("ran", "; ".join(each))]


def _engine_table(result: Result, view: View) -> list[Table]:
    """Which engine ran each convolution, unless the stage table has said all there is."""
    layers = _convolutions(result)
    is_default = result.settings.conv == DEFAULT_ENGINE
    if not layers or (is_default and not any(layer.details for layer in layers)):
        return []
    rows = []
    for layer in view.layers(layers):
        executed = layer.executed_flops or 0
        how = [f"{key.replace('_', ' ')}: {text}" for key, text in layer.details.items()] or [""]
        giga = [number_text(count / 1e9) if count else ABSENT for count in (layer.flops, executed)]
        rate = giga_rate_text(executed, layer.mean_ms)
        rows.append([layer.name, layer.engine, how[0], *giga, rate])
        rows += [[layer.name, "", line, "", "", ""] for line in how[1:]]
    headers = ["layer", "engine", "how", "direct GFLOP", "executed", "executed GFLOP/s"]
    title = "Engines, and the arithmetic that they really do"
    return [Table(title, headers, rows, (0, 1, 2), drop_order=("direct GFLOP", "how", "executed"))]


def _int8_table(result: Result, view: View) -> list[Table]:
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
    return [Text([f"Against fp32, the error is {listing(errors, most=8)} ({ERROR_DEFINITION})."])]


def error_cell(error: float | None) -> str:
    if error is None:
        return "not finite"
    return f"{error:.1e}" if error else "0"


def by_type(result: Result) -> dict[str, list[LayerResult]]:
    """The slowest type first."""
    groups: dict[str, list[LayerResult]] = {}
    for layer in result.layers:
        groups.setdefault(layer.type or "unknown", []).append(layer)
    return dict(sorted(groups.items(), key=lambda item: -sum(x.mean_ms for x in item[1])))


def _type_table(result: Result) -> Table:
    total = sum(layer.mean_ms for layer in result.layers)
    rows = [
        [
            name,
            ", ".join(dict.fromkeys(layer.engine for layer in layers)),
            str(len(layers)),
            *_times(layers, result),
            share_text(ratio(sum(layer.mean_ms for layer in layers), total), 1),
        ]
        for name, layers in by_type(result).items()
        if any(layer.engine != "none" for layer in layers)
    ]
    counted = "steps" if any(layer.members for layer in result.layers) else "layers"
    headers = ["type", "kernels", counted, "forward ms", "backward ms", "share"]
    title = f"By layer type{partial_mark(result)}"
    return Table(title, headers, rows, (0, 1), drop_order=(counted, "kernels"))


def _accounting(result: Result, details: bool) -> list[Text]:
    """A short report says only what would mislead if left out, and what -repeats is for."""
    layers, samples = sum(layer.mean_ms for layer in result.layers), result.samples_ms
    whole = fmean(samples)
    # Adding 0.0 turns a rounded -0.0 into 0.0.
    gap_ms, gap_share = (round(gap, 3) + 0.0 for gap in (whole - layers, 1 - layers / whole))
    lines = [
        f"The layers sum to {ms_text(layers)} ms and the whole net{partial_mark(result)} takes "
        f"{ms_text(whole)} ms: a gap of {gap_ms:.3f} ms ({gap_share:.1%})."
    ]
    if result.settings.runtime != OURS and result.ceilings:
        lines.append("The layers were timed under a profiler, and the whole net without one.")
    if not details:
        lines = lines if abs(gap_share) >= GAP_WORTH_SAYING else []
    elif len(samples) > 1 and result.totals.resolution_ms:
        lines.append(
            f"Times are means. Iterations took {ms_text(min(samples))} to {ms_text(max(samples))} "
            "ms, give or take 1 ms: Caffe cut each to whole milliseconds."
        )
    elif len(samples) > 1:
        lines.append(
            f"Times are means. Iterations took {ms_text(min(samples))} to {ms_text(max(samples))} "
            f"ms, with a median of {ms_text(median(samples))}."
        )
    if result.is_repeated:
        means = result.process_means(samples)
        found = estimate(means, least=2)
        reach = student_t(0.05, found.freedom) * found.variance**0.5
        known = f"known to ±{reach:.1%}" if reach < 0.5 else "barely known: raise -repeats"
        lines.append(
            f"The processes' means were {ms_text(min(means))} to {ms_text(max(means))} ms, so the "
            f"total is {known}."
        )
    return [Text(lines)] if lines else []


def _where(result: Result, view: View) -> str:
    """The slowest types, as many as fit on one line. Every share is of all the layers' time."""
    total = sum(layer.mean_ms for layer in result.layers)

    def share(name: str, ms: float) -> str:
        return f"{name} {share_text(ratio(ms, total))}"

    times: Counter[str] = Counter()
    stages: dict[str, Counter[str]] = defaultdict(Counter)
    fused = {layer.type.partition("+")[0] for layer in result.layers if layer.members}
    for layer in result.layers:
        name = layer.type.partition("+")[0] or "unknown"
        name += "+…" * (name in fused)
        times.update({name: layer.mean_ms})
        for timing in layer.timings if layer.engine not in _NOT_ENGINES else ():
            for stage, ms in timing.stages_ms.items():
                family = _FAMILIES.get(stage.rpartition("_")[2], STAGE_NAMES.get(stage, stage))
                stages[name].update({} if stage in ("wait", "bias") else {family: ms})
    hint = "" if view.details else "; see -details"
    for count in range(MOST_NAMED, 0, -1):
        parts = []
        for name, ms in times.most_common(count):
            own = ", ".join(share(*stage) for stage in stages[name].most_common(MOST_NAMED))
            parts.append(share(name, ms) + f" ({own})" * bool(own))
        if rest := [ms for _, ms in times.most_common()[count:]]:
            parts.append(share("other", sum(rest)))
        line = f"Where the time goes: {', '.join(parts)}{partial_mark(result)}{hint}"
        if len(line) <= LINE:
            break
    return line


def _percentiles_text(result: Result) -> str:
    """Empty if there are too few samples for more than a median."""
    if result.p90_ms is None:
        return ""
    known = {"p50": result.p50_ms, "p90": result.p90_ms, "p99": result.p99_ms}
    text = ", ".join(f"{name} {ms_text(ms)} ms" for name, ms in known.items() if ms is not None)
    return text if result.p99_ms is not None else f"{text} (p99 needs 100 iterations)"


def _decimal(value: float) -> str:
    return f"{value:.1f}" if value >= 10 else number_text(value)


def _rate_lines(result: Result) -> list[str]:
    """Times alone, if the batch is unknown."""
    images, forward, backward = result.images, result.forward_s, result.backward_s
    if images is None:
        each = 1e3 / result.settings.iterations
        ahead = f"{ms_text(each * forward)} ms a pass"
        both = f"{ms_text(each * (forward + (backward or 0)))} ms an iteration"
    else:
        tf, tb = (f"{_decimal(seconds or 0)} s" for seconds in (forward, backward))
        rates = [_decimal(rate or 0) for rate in (result.forward_images_per_s, result.images_per_s)]
        ahead = f"{images} / Tf = {images} / {tf} = {rates[0]} images/s"
        both = f"{images} / (Tf + Tb) = {images} / ({tf} + {tb}) = {rates[1]} images/s"
    lines = [f"Forward:             {ahead}"]
    return lines if backward is None else [*lines, f"Forward + backward:  {both}"]


def why_stopped(result: Result) -> str:
    return "at -time-limit" if result.settings.stopped_by == OUT_OF_TIME else "once settled"


def _cut_short(result: Result, planned: int) -> str:
    images = (result.net.batch or 0) * planned * len(result.processes)
    return f"Stopped {why_stopped(result)}; -iterations {planned} gives the full {images or 'run'}."


def _answer(result: Result, view: View) -> Text:
    mark = partial_mark(result)
    lines = [_where(result, view), *(line + mark for line in _rate_lines(result))]
    if planned := result.settings.iterations_planned:
        lines.append(_cut_short(result, planned))
    if (percentiles := _percentiles_text(result)) and (view.details or result.backward_s is None):
        what = "Latency of a batch:" if result.backward_s is None else "One iteration:"
        lines.append(f"{what:21}{percentiles}{mark}")
    if result.epoch_s is not None:
        work = "forward compute" if result.backward_s is None else "compute"
        size, seconds = result.settings.epoch_size, _decimal(result.epoch_s)
        lines.append(f"One epoch:           {size:,} images take {seconds} s of {work}{mark}")
    if energy := result.energy:
        figures = {
            "W": energy.watts,
            "J an image": energy.joules_per_image,
            "images/s per watt": energy.images_per_s_per_watt,
        }
        known = ", ".join(
            f"{number_text(x)} {unit}" for unit, x in figures.items() if x is not None
        )
        lines.append(f"Energy:              {known}, over {number_text(energy.seconds)} s{mark}")
    return Text(lines, headline=True)
