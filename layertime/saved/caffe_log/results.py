"""Turns one run of a log into a result, or says why it makes none."""

from __future__ import annotations

from layertime.errors import InputError
from layertime.errors.places import shown_name
from layertime.options.engines import OURS, RUNTIMES
from layertime.results.result import LayerResult, NetInfo, Result, RunSettings, Timing
from layertime.saved.caffe_log.facts import (
    Facts,
    Stated,
    batch_of,
    gives_sums,
    is_forward_only,
    iteration_count,
    totals_of,
)
from layertime.saved.caffe_log.messages import Says, milliseconds
from layertime.saved.caffe_log.runs import Run
from layertime.saved.caffe_log.work import Key, add_work, keys_of
from layertime.support.units import listing

SAVE_ALL = "Save all of the stderr of `caffe time`."
_BEFORE_THE_ROWS = (
    Says.EARLY_COUNT,
    Says.BENCHMARK_BEGINS,
    Says.COUNT,
    Says.ITERATION,
    Says.TABLE_BEGINS,
)


def result_of(run: Run, file: str, stated: Stated) -> Result:
    """An error's cause continues a sentence that starts with the run."""
    forward, backward = _passes(run)
    count = iteration_count(run)
    if count is None and gives_sums(run):
        raise InputError("gives sums, but not the number of iterations.", remedy=SAVE_ALL)
    divisor = count if count and gives_sums(run) else 1
    facts = Facts(run)
    gradients = facts.gradients()
    if gradients == "none" or not (backward or any(row.backward for row in facts.rows)):
        gradients, backward = "none", None
    layers = _layers(facts, divisor, runs_backward=backward is not None)
    plan = None
    if not run.last(Says.OUR_ENGINE):
        tops = {key: layer.tops for key, layer in facts.created.items()}
        plan = add_work(layers, facts.echo, tops, facts.phase())
    batch, batch_axis = batch_of(facts, plan, stated)
    is_ours = facts.engine() != "caffe"
    result = Result(
        net=NetInfo(
            name=facts.name() or shown_name(file),
            batch=batch,
            batch_axis=batch_axis,
            skipped=facts.skipped(),
            untimed=_untimed(facts, layers),
            may_lack_layers=not (facts.created or run.last(*_BEFORE_THE_ROWS)),
        ),
        settings=RunSettings(
            iterations=count or 1,
            runtime=_runtime(facts.engine()) if is_ours else "caffe",
            conv=facts.engine(),
            precision=facts.precision(),
            backward=_backward_mode(gradients, is_ours),
            gradients=gradients,
            phase=facts.phase(),
            fuse=bool(run.last(Says.OUR_FUSION)),
        ),
        machine={"device": facts.device(), "tool": "layertime" if is_ours else "Caffe"},
        layers=list(layers.values()),
        wrong_layers=facts.wrong_layers(),
        totals=totals_of(run, forward / divisor, None if backward is None else backward / divisor),
    )
    result.warnings = _warnings(result, run)
    result.notes = _notes(result, facts)
    return result


def _runtime(engine: str) -> str:
    return engine if engine in RUNTIMES else OURS


def _passes(run: Run) -> tuple[float, float | None]:
    if not run.last(Says.FORWARD) or not (run.last(Says.BACKWARD) or is_forward_only(run)):
        if run.last(Says.TRAINING):
            raise InputError(
                "comes from training, which times no layers.", remedy="Run `caffe time` on the net."
            )
        if run.last(Says.FAILURE):
            raise InputError(
                "ends in a failure, with no complete table of times.",
                remedy="Fix what Caffe reports there, and time the net again.",
            )
        raise InputError(
            "has no complete table of times.",
            remedy="It may have been cut short; save all of the stderr of `caffe time`.",
        )
    forward, backward = milliseconds(run.last(Says.FORWARD)), milliseconds(run.last(Says.BACKWARD))
    if forward is None or (backward is None and run.last(Says.BACKWARD)):
        direction = "forward" if forward is None else "backward"
        raise InputError(f"has a total for {direction} that can't be read.", remedy=SAVE_ALL)
    if not forward:
        raise InputError("gives 0 ms for the forward pass.", remedy="Time a larger batch.")
    return forward, backward


def _layers(facts: Facts, divisor: int, runs_backward: bool) -> dict[Key, LayerResult]:
    layers = {}
    for key, row in zip(keys_of([row.name for row in facts.rows]), facts.rows, strict=True):
        if row.forward is None or (runs_backward and row.backward is None):
            continue
        forward = Timing(samples_ms=[row.forward / divisor])
        backward = Timing(samples_ms=[(row.backward or 0) / divisor]) if runs_backward else None
        layers[key] = facts.layer(key, row.name, forward, backward)
    if not layers:
        raise InputError(
            "has totals, but no layer whose times can all be read.",
            remedy=f"{SAVE_ALL} Caffe's OpenCL branch times layers only with -lt.",
        )
    return layers


def _untimed(facts: Facts, layers: dict[Key, LayerResult]) -> list[str]:
    named: dict[Key, str] = {}
    for names in (facts.created_names, [row.name for row in facts.rows]):
        named.update(zip(keys_of(names), names, strict=True))
    return [name for key, name in named.items() if key not in layers]


def _backward_mode(gradients: str, is_ours: bool) -> str:
    if gradients == "none":
        return "none"
    return "full" if is_ours and gradients == "all" else "caffe"


def _warnings(result: Result, run: Run) -> list[str]:
    warnings = []
    if untimed := result.net.untimed:
        warnings.append(
            f"the log's times for {listing(untimed, most=20)} are missing or can't be read, so the "
            "table of layers is incomplete. The whole net's times are not affected."
        )
    if result.net.may_lack_layers:
        warnings.append(
            "the log starts in its table of layers, so the first rows may be missing. "
            "The whole net's times are not affected."
        )
    read, count = len(result.totals.iteration_samples_ms), result.settings.iterations
    if 0 < read < count or not all(line["time"] for line in run.every(Says.ITERATION)):
        warnings.append(f"the times of only {read} of the log's {count} iterations can be read.")
    return warnings


def _notes(result: Result, facts: Facts) -> list[str]:
    notes = []
    if iteration_count(facts.run) is None:
        notes.append("the log does not say how many iterations ran, so its means count as one.")
    # Twice, because a GPU's timers for a layer and for a pass need not agree exactly.
    longest = 2 * max(result.mean_ms, 1)
    if names := [layer.name for layer in result.layers if layer.mean_ms > longest]:
        notes.append(
            f"the log gives {listing(names)} more time than the whole net, which can't be right."
        )
    return notes
