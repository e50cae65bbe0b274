"""Which run is faster, where, and whether the difference is real."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

from layertime.options.engines import OURS
from layertime.results.displayable import Displayable
from layertime.results.matching import (
    Pair,
    differences,
    has_same_batch,
    has_same_images,
    learns_alike,
    match_layers,
    other_batch_text,
    other_gradients_text,
    other_net_text,
    partial_text,
    recounted,
    same_gradients,
    scope_of,
)
from layertime.results.names import short_names
from layertime.results.noise import Noise
from layertime.results.regrouping import regrouped
from layertime.results.result import OWN_WORK, LayerResult, Result
from layertime.results.statistics import Speedup, added_up
from layertime.results.verdicts import why_no_verdict

CHANGES = ("removed", "added", "changed", "none")


@dataclass(frozen=True)
class LayerComparison:
    name: str
    type: str
    scope: str  # what was compared: "both" directions, "forward", or "none"
    change: str  # one of CHANGES
    old: LayerResult | None
    new: LayerResult | None
    baseline_ms: float | None = None
    ms: float = 0  # for as many images as the baseline's batch
    speedup: Speedup = field(default_factory=Speedup)
    error: float | None = None  # of its output against the baseline's; it may be infinite

    @property
    def difference(self) -> float | None:
        """The error as JSON and CSV hold it."""
        return _if_finite(self.error)

    @property
    def module(self) -> str:
        return next((layer.module for layer in (self.new, self.old) if layer), "")

    @property
    def layer_count(self) -> int:
        return max(layer.layer_count for layer in (self.old, self.new) if layer)

    @property
    def is_clear(self) -> bool:
        """Whether its change in time is more than noise. Being added or removed is."""
        return self.change in ("added", "removed") or self.speedup.verdict in ("faster", "slower")

    @property
    def saved_ms(self) -> float:
        is_counted = self.scope != "none" or self.change in ("added", "removed")
        return (self.baseline_ms or 0) - self.ms if is_counted else 0


@dataclass(frozen=True)
class Account:
    """The part that the layers with one kind of change have in the difference."""

    layers: int
    baseline_ms: float
    ms: float

    @property
    def saved_ms(self) -> float:
        return self.baseline_ms - self.ms


class RivalComparison:
    """One rival against the baseline."""

    def __init__(
        self, noise: Noise, numerical: Sequence[float | None], race: Sequence[Result]
    ) -> None:
        a, b = noise.a, noise.b
        self.noise, (self.baseline, self.rival) = noise, noise.labels
        pairs = match_layers(a, b)
        alike = [scope_of(a, b, old, new) if new else "none" for old, new in pairs]
        unlike = [
            pair
            for pair, scope in zip(pairs, alike, strict=True)
            if scope == "none" and self._counts_as_a_difference(pair)
        ]
        self.nets_differ = bool(unlike)
        self.why_no_verdict = why_no_verdict(b, race) or why_no_verdict(a, race)
        is_checked = a.was_checked and b.was_checked and not unlike and not self.why_no_verdict
        self.agrees = False if a.wrong_layers or b.wrong_layers else True if is_checked else None
        self.differences = differences(a, b, self.nets_differ)
        in_a, in_b = (short_names([layer.name for layer in run.layers]) for run in (a, b))
        self.shown_names = in_a | in_b
        self.other_work = other_net_text(unlike, self.shown_names) if unlike else None
        self.scope = "both"  # of the total
        self.obstacle: str | None = None  # why there is no total speed-up, if there is none
        # An image's time depends on the batch, so one difference would pass for the other.
        self._is_confounded = not has_same_batch(a, b) and (
            self.nets_differ or not has_same_images(a, b)
        )
        if self._is_confounded:
            self.scope, self.obstacle = "none", other_batch_text(a, b)
            self.other_work = self.obstacle
        elif a.net.skipped != b.net.skipped:
            self.scope, self.obstacle = "none", partial_text(a, b)
            self.other_work = self.obstacle
        elif self._has_other_gradients(names := self._other_backward(pairs, alike)):
            names = [self.shown_names[name] for name in names]
            self.scope, self.obstacle = "forward", other_gradients_text(a, b, names)
            self.other_work = ", and ".join(filter(None, [self.other_work, self.obstacle]))
        self._tests = max(sum(1 for old, new in pairs if old and new), 1)
        self.layers = [self._layer(pair, scope) for pair, scope in zip(pairs, alike, strict=True)]
        for index, error in enumerate(numerical[: len(b.layers)]):
            self.layers[index] = replace(self.layers[index], error=error)
        self.total = self.forward = Speedup()
        if self.scope == "both":
            self.total = self._speedup(a.samples_ms, b.samples_ms)
        if self.scope != "none":
            self.forward = self._speedup(a.totals.forward_samples_ms, b.totals.forward_samples_ms)

    def __repr__(self) -> str:
        speedup = "" if self.speedup is None else f"{self.speedup:#.3g}×, "
        return f"<{self.rival!r} against {self.baseline!r}: {speedup}{self.verdict}>"

    @property
    def speedup(self) -> float | None:
        return self.total.speedup

    @property
    def low(self) -> float | None:
        return self.total.low

    @property
    def high(self) -> float | None:
        return self.total.high

    @property
    def verdict(self) -> str:
        return self.total.verdict

    def _counts_as_a_difference(self, pair: Pair) -> bool:
        """A log may have lost rows, and old logs have none for the input."""
        (old, new), a, b = pair, self.noise.a.net, self.noise.b.net
        layer = new or old
        runtimes = {run.settings.runtime for run in (self.noise.a, self.noise.b)}
        if runtimes != {OURS} and a.digest and a.digest == b.digest:
            return False  # each runtime folds and parts one model in its own way
        if (
            layer is None
            or layer.type in ("Input", OWN_WORK)
            or layer.name in (*a.untimed, *b.untimed)
        ):
            return False
        return bool(old or not a.may_lack_layers) and bool(new or not b.may_lack_layers)

    def _other_backward(self, pairs: Sequence[Pair], alike: Sequence[str]) -> list[str]:
        """In another model, an unchanged layer may need a data gradient that it did not before."""
        if self.nets_differ:
            return [new.name for old, new in pairs if old and new and not learns_alike(old, new)]
        scopes = zip(pairs, alike, strict=True)
        return [new.name for (_, new), scope in scopes if new and scope == "forward"]

    def _has_other_gradients(self, names: Sequence[str]) -> bool:
        return bool(names) or (self.nets_differ and not same_gradients(self.noise.a, self.noise.b))

    def _layer(self, pair: Pair, alike: str) -> LayerComparison:
        (old, new), scope, change = pair, alike, "none"
        layer = new or old
        assert layer
        if not (old and new):
            if self._counts_as_a_difference(pair):
                change = "added" if new else "removed"
        elif alike == "none" or (alike == "forward" and self.scope == "both"):
            scope, change = self.scope, "changed"
        elif self.nets_differ and self.scope == "forward":
            scope = "forward"
        found = LayerComparison(layer.name, layer.type, scope, change, old, new)
        return self.summed([found], layer.name)

    def summed(
        self, layers: Sequence[LayerComparison], name: str, tests: int = 0
    ) -> LayerComparison:
        """Several layers as one row. It has a speed-up if all were compared in the same way.

        Its interval allows for as many `tests` as there are layers, unless told otherwise.
        """
        old = added_up([self._samples(layer.old, layer.scope) for layer in layers])
        new = added_up([self._samples(layer.new, layer.scope) for layer in layers])
        first, scopes = layers[0], {layer.scope for layer in layers}
        # A layer that only one net has counts as the total does, so that a module has a verdict.
        counted = {self.scope if x.change in ("added", "removed") else x.scope for x in layers}
        scopes = counted if old and new else scopes
        scope = next(iter(scopes)) if len(scopes) == 1 else "none"
        is_comparable = old and new and scope != "none"
        return replace(
            first,
            name=name,
            scope=scope,
            change=first.change if len({layer.change for layer in layers}) == 1 else "changed",
            baseline_ms=fmean(old) if old else None,
            ms=fmean(self.noise.per_batch(new)) if new else 0.0,
            speedup=self._speedup(old, new, tests or self._tests) if is_comparable else Speedup(),
            error=_largest_error(layers),
        )

    def _samples(self, layer: LayerResult | None, scope: str) -> list[float]:
        if layer is None:
            return []
        is_forward = scope == "forward" or (scope == "none" and self.scope == "forward")
        return layer.forward.samples_ms if is_forward else layer.samples_ms

    def _speedup(self, old: Sequence[float], new: Sequence[float], layers: int = 0) -> Speedup:
        if self.why_no_verdict or self._is_confounded:
            return Speedup()
        return self.noise.speedup(old, new, layers)

    def whole_ms(self, scope: str) -> tuple[float, float]:
        """The baseline's time and the rival's, for the baseline's batch."""
        old, new = (
            run.totals.forward_samples_ms if scope == "forward" else run.samples_ms
            for run in (self.noise.a, self.noise.b)
        )
        return fmean(old), fmean(self.noise.per_batch(new))

    def accounts(self) -> dict[str, Account]:
        """By change. With `outside`, the time that no layer has, they add up to the whole nets."""
        if self.scope == "none":
            return {}
        accounts = {}
        for change in CHANGES:
            layers = [layer for layer in self.layers if layer.change == change]
            old = _mean_sum([layer.old for layer in layers], self.scope)
            [new] = self.noise.per_batch([_mean_sum([layer.new for layer in layers], self.scope)])
            count = sum(layer.layer_count for layer in layers if layer.type != "Input")
            accounts[change] = Account(count, old, new)
        old, new = self.whole_ms(self.scope)
        old -= sum(account.baseline_ms for account in accounts.values())
        new -= sum(account.ms for account in accounts.values())
        return accounts | {"outside": Account(0, old, new)}

    @property
    def largest_error(self) -> float | None:
        return _largest_error(self.layers)

    @property
    def largest_difference(self) -> float | None:
        """The largest error as JSON and CSV hold it."""
        return _if_finite(self.largest_error)

    def main_layers(
        self, most: int = 5, enough: float = 0.8
    ) -> tuple[list[LayerComparison], float]:
        """The few that clearly add most to the difference, and the milliseconds that all make."""
        total = sum(layer.saved_ms for layer in self.layers)
        chosen: list[LayerComparison] = []
        clear = [layer for layer in self.layers if layer.is_clear]
        for layer in sorted(clear, key=lambda layer: -layer.saved_ms * total)[:most]:
            if layer.saved_ms * total <= 0 or sum(x.saved_ms for x in chosen) / total >= enough:
                break
            chosen.append(layer)
        return chosen, total

    def fused_rows(self) -> list[LayerComparison]:
        """Those that are one step in one of the runs, and a sum of rows in the other."""
        if self.noise.a.settings.fuse == self.noise.b.settings.fuse:
            return []
        return [x for x in self.layers if x.old and x.new and x.old.members and x.new.members]


def _largest_error(layers: Sequence[LayerComparison]) -> float | None:
    return max((layer.error for layer in layers if layer.error is not None), default=None)


def _if_finite(error: float | None) -> float | None:
    return None if error == math.inf else error


def _mean_sum(layers: Sequence[LayerResult | None], scope: str) -> float:
    return sum(x.forward.mean_ms if scope == "forward" else x.mean_ms for x in layers if x)


@dataclass(kw_only=True, repr=False)
class Comparison(Displayable):
    """Runs to set against the first."""

    labels: list[str]
    runs: list[Result]
    interleaved: bool = False
    looks: int = 0  # if it might have stopped at another count: the k of `tests_for_look`
    # For each run and layer: its output's largest error over the baseline's largest value.
    output_differences: list[list[float | None]] = field(default_factory=list)
    # For each run: the places in that list of the errors that are None because they are not finite.
    not_finite: list[list[int]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.runs = [recounted(run, self.runs) for run in self.runs]

    @cached_property
    def comparisons(self) -> list[RivalComparison]:
        """Layers that any run has fused make one row in all of them."""
        runs = [(run, self._errors(index)) for index, run in enumerate(self.runs)]
        for fused in (run for run in self.runs if any(layer.members for layer in run.layers)):
            runs = [regrouped(*each, like=fused) for each in runs]
        baseline, _ = runs[0]
        return [
            RivalComparison(
                Noise(baseline, run, (self.labels[0], label), self.interleaved, self.looks),
                errors,
                self.runs,
            )
            for label, (run, errors) in zip(self.labels[1:], runs[1:], strict=True)
        ]

    def why_no_verdict(self, run: Result) -> str:
        return why_no_verdict(run, self.runs)

    def _errors(self, index: int) -> list[float | None]:
        """A run's `output_differences`, with infinity for those that are not finite."""
        if not self.output_differences:
            return []
        run, errors = self.runs[index], self.output_differences[index]
        places = self.not_finite[index] if index < len(self.not_finite) else []
        # The differences are of the first images, but the checks have seen them all.
        wrong = (*self.runs[0].wrong_layers, *run.wrong_layers)
        names = {each.layer for each in wrong if each.array == "output" and each.error is None}
        return [
            math.inf if place in places or layer.name in names else difference
            for place, (layer, difference) in enumerate(zip(run.layers, errors, strict=False))
        ]
