"""The sentences about what limits a layer, and what is known if nothing is shown to."""

from __future__ import annotations

from collections.abc import Sequence

from layertime.layers.work import WHOLE
from layertime.reports.document import ms_text
from layertime.reports.pages.timing import STAGE_NAMES
from layertime.results.limits import IN_CACHE, Judgement, Stage, stages_of
from layertime.results.result import Ceilings, LayerResult, Result
from layertime.support.units import listing, number_text, plural

WORTH_SAYING, WORTH_NAMING = 0.25, 0.03  # of a layer's time
TINY_WORK_MS, TINY_TIME_MS = 0.01, 0.5
LIMIT_NAMES = {"compute": "compute", "memory": "memory", "launch": "launch overhead"}
_CAUSES = {
    "compute": "arithmetic at the GEMM ceiling",
    "memory": "traffic at the memory ceiling",
    "launch": "the card's wait for Python",
}
_TRAITS = {
    "outside_blas": "Its multiply-adds run outside BLAS, whose speed the GEMM ceiling measures.",
    "uncounted": "It is a plug-in, whose arithmetic is not counted.",
    "one_thread": "It uses only one of the threads.",
    "several_passes": "It makes several passes over the data, while its bytes are counted once.",
    "indexing": "It gathers or scatters values through indices.",
    "sorting": "It sorts.",
    "random": "It draws random numbers.",
    "sequential": "It loops in Python, and each turn waits for the one before.",
    "data_dependent": "Its work depends on the data; the counts are for its largest output.",
}


def percent(share: float) -> str:
    """Never rounded to all or nothing."""
    if 0 < share < 0.005:
        return "under 1%"
    return "over 99%" if 0.995 <= share < 1 - 1e-9 else f"{share:.0%}"


def break_even(run: Result, layers: Sequence[LayerResult]) -> str:
    """The FLOPs a byte at which compute and memory take equally long, for these layers."""
    assert run.ceilings is not None
    balances = {}
    for layer in layers:
        own = run.ceilings.for_layer(layer)
        balances[layer.precision] = number_text(own.gemm_flops_per_s / own.memory_bytes_per_s)
    if run.ceilings.fp32_gemm_flops_per_s is None:
        return next(iter(balances.values()))
    return listing([f"{balance} in {precision}" for precision, balance in balances.items()])


def limit_sentence(judgement: Judgement) -> str:
    parts = [
        f"{_CAUSES[name]} accounts for {percent(share)}"
        for name, share in sorted(judgement.shares.items(), key=lambda item: -item[1])
        if share
    ]
    evidence = f"of its {ms_text(judgement.ms)} ms, {listing(parts)}"
    if judgement.limit:
        return f"The limit is {LIMIT_NAMES[judgement.limit]}: {evidence}."
    if parts:
        return f"No one limit explains the time: {evidence}."
    return f"No limit is shown to explain its {ms_text(judgement.ms)} ms."


def about_stages(layer: LayerResult, ceilings: Ceilings) -> list[str]:
    """Where much of the time goes to other things than arithmetic."""
    stages = [stage for timing in layer.timings for stage in stages_of(timing, ceilings)]
    moving = [s for s in stages if s.name not in (WHOLE, "bias") and not s.work.flops]
    moving = [s for s in moving if s.work.bytes and _share([s], layer) >= WORTH_NAMING]
    waiting = [stage for stage in stages if stage.name == "wait"]
    lines = []
    if (share := _share(moving, layer)) >= WORTH_SAYING:
        names = listing(list(dict.fromkeys(STAGE_NAMES.get(s.name, s.name) for s in moving)))
        lines.append(f"Moving data, in {names}, takes {percent(share)} of the time.")
    if (share := _share(waiting, layer)) >= WORTH_SAYING:
        lines.append(f"The threads stand idle for {percent(share)} of the time.")
    cached = [stage for stage in stages if stage.bound == "memory" and stage.share > IN_CACHE]
    if (share := _share(cached, layer)) >= WORTH_SAYING:
        lines.append(
            f"For {percent(share)} of the time it moves data faster than the memory ceiling, so "
            "the caches serve at least part of it."
        )
    return lines


def what_is_known(layer: LayerResult, ceilings: Ceilings) -> list[str]:
    """Facts that bear on a time which no ceiling explains. None is claimed to be the cause."""
    stages = [stage for timing in layer.timings for stage in stages_of(timing, ceilings)]
    lines = []
    if layer.engine == "plain":
        lines.append("It runs the plain version, which is written to be read and is not tuned.")
    if uncounted := [stage for stage in stages if stage.work.may_execute_fewer and stage.ms]:
        rate = 1e3 * sum(s.work.flops for s in uncounted) / sum(s.ms for s in uncounted)
        reached_text = percent(rate / ceilings.gemm_flops_per_s)
        lines.append(
            f"{layer.engine} does not tell how much arithmetic it executes. The direct "
            f"algorithm's FLOPs in that time would be {reached_text} of the GEMM ceiling."
        )
    if layer.functions:
        count = plural(len(layer.functions), "transcendental function")
        lines.append(f"It evaluates {count}: {listing(layer.functions)}.")
    lines += [sentence for trait, sentence in _TRAITS.items() if trait in layer.traits]
    products = [stage for stage in stages if stage.work.gemms and stage.name != WHOLE]
    if (share := _share(products, layer)) >= WORTH_SAYING:
        reached = sum(stage.least_ms for stage in products) / sum(stage.ms for stage in products)
        lines.append(
            f"Its GEMMs take {percent(share)} of the time, at {percent(reached)} of the speed "
            "that the ceilings allow them."
        )
    least_ms = sum(stage.least_ms for stage in stages)
    if least_ms < TINY_WORK_MS and layer.mean_ms < TINY_TIME_MS:
        lines.append("It has very little to do, and every call from Python has a fixed cost.")
    return lines


def _share(stages: Sequence[Stage], layer: LayerResult) -> float:
    return sum(stage.ms for stage in stages) / layer.mean_ms if layer.mean_ms else 0
