"""Times layers with CUDA events, without making the card wait between them.

An event measures the card's time, including any that it spends waiting for Python. So a delay
goes first, and the host queues the layers behind it. The launch queue holds only about a thousand
entries, so a pass is cut into stretches. Each has its own delay, and ends before the next begins.

Events take the card's time too. Each stretch begins with a few that have nothing between them, and
the length of such an empty span is taken off every other.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import resources
from itertools import pairwise
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import cupy
import numpy as np

from layertime.backends.device import Call, Device, Profile, TimerCheck
from layertime.options.records import GRAPH

STRETCH = 32  # layers or stages, which leaves room for about 30 launches in each
ROOM_FOR_A_LAYER = 10  # of those; with fewer left, a stretch ends between layers, not inside one
EMPTY_SPANS = 3
TRIALS = 5
FIRST_DELAY_S, SHORTEST_DELAY_S, LONGEST_DELAY_S = 0.01, 0.001, 0.1
Rival = TypeVar("Rival")
SHORT_S, MEDIUM_S, LONG_S = 0.0002, 0.002, 0.02
SHARE_ALLOWED = 0.05
# What a launch and an event may add; waking the host may take far longer.
EVENT_SLACK_S, HOST_SLACK_S = 50e-6, 1e-3
ATTEMPTS = 10  # another program on the card lengthens some, but a broken timer fails them all


@cache
def _spin_kernel() -> Any:
    source = resources.files("layertime.backends.cuda") / "kernels" / "spin.cu"
    return cupy.RawKernel(source.read_text(encoding="utf-8"), "spin")


def spin(seconds: float) -> None:
    """Queue a kernel that lasts this long by the card's own timer."""
    _spin_kernel()((1,), (1,), (np.uint64(round(seconds * 1e9)),))


@dataclass
class Delay:
    """How long the card is held back before one stretch: twice what queuing it last took."""

    seconds: float = FIRST_DELAY_S
    is_in_vain: bool = False  # some layer waits for the card, and so outlasts any delay

    def adapt(self, queuing_s: float, fell_behind: bool) -> None:
        self.is_in_vain = fell_behind and (self.is_in_vain or self.seconds == LONGEST_DELAY_S)
        if self.is_in_vain:
            queuing_s -= self.seconds
        self.seconds = min(max(2 * queuing_s, SHORTEST_DELAY_S), LONGEST_DELAY_S)


class _Span(NamedTuple):
    call: int
    stage: str | None


class Timeline:
    def __init__(self) -> None:
        self._events: list[Any] = []
        self._delays: dict[tuple[int, bool], list[Delay]] = {}  # for each pass
        self._pass: _Pass | None = None

    def lap(self, stage: str) -> None:
        """Bill the work queued since the previous lap to `stage`. Free outside a profile."""
        if self._pass is not None:
            self._pass.lap(stage)

    def profile(self, calls: Sequence[Call], with_stages: bool) -> Profile:
        if not calls:
            return Profile(0, [], [])
        self._events += [
            cupy.cuda.Event() for _ in range(len(self._events), 1 + EMPTY_SPANS + STRETCH)
        ]
        delays = self._delays.setdefault((id(calls[0]), with_stages), [])
        self._pass = _Pass(self._events, delays, with_stages)
        try:
            return self._pass.run(calls)
        finally:
            self._pass = None

    def quickest(self, rivals: Mapping[Rival, Call]) -> Rival:
        """The one whose call takes the card least long, by the median of turns taken in a ring."""
        names, calls = list(rivals), list(rivals.values())
        if len(names) == 1:
            return names[0]
        for call in calls:  # loads its kernels
            call()
        seconds = self.profile(calls * TRIALS, with_stages=False).calls
        return min(names, key=lambda name: median(seconds[names.index(name) :: len(names)]))


class _Pass:
    """One profile as it is being taken."""

    def __init__(self, events: list[Any], delays: list[Delay], with_stages: bool) -> None:
        self._events, self._delays, self._with_stages = events, delays, with_stages
        self._profile = Profile(0, [], [])
        self._timed: list[tuple[_Span, float]] = []  # of the finished stretches, in seconds
        self._empty_s: list[float] = []
        self._spans: list[_Span] = []  # of the current stretch
        self._room = STRETCH  # in it, for more layers and stages
        self._stretch = 0
        self._began = 0.0  # when the host began to queue the current stretch
        self._waited_s = 0.0  # between stretches, during the current call

    def run(self, calls: Sequence[Call]) -> Profile:
        profile = self._profile
        self._begin_stretch()
        for call in calls:
            if self._spans and self._room < ROOM_FOR_A_LAYER:
                self._next_stretch()
            profile.calls.append(0.0)
            profile.stages.append({})
            self._waited_s, start = 0.0, perf_counter()
            call()
            profile.launches.append(perf_counter() - start - self._waited_s)
            self._room -= 1
            self._close_span(None)
        self._end_stretch()
        self._add_up()
        return profile

    def lap(self, stage: str) -> None:
        self._room -= 1
        if self._with_stages or not self._room:
            self._close_span(stage if self._with_stages else None)
        if not self._room:
            self._next_stretch()

    def _close_span(self, stage: str | None) -> None:
        self._spans.append(_Span(len(self._profile.calls) - 1, stage))
        self._events[EMPTY_SPANS + len(self._spans)].record()

    def _next_stretch(self) -> None:
        start = perf_counter()
        self._end_stretch()
        self._begin_stretch()
        self._waited_s += perf_counter() - start

    def _begin_stretch(self) -> None:
        if self._stretch == len(self._delays):
            self._delays.append(Delay())
        spin(self._delays[self._stretch].seconds)
        self._began = perf_counter()
        for event in self._events[: 1 + EMPTY_SPANS]:
            event.record()

    def _end_stretch(self) -> None:
        fell_behind = self._events[0].done  # the delay ended before the host had finished
        self._delays[self._stretch].adapt(perf_counter() - self._began, fell_behind)
        self._profile.host_fell_behind |= fell_behind
        cupy.cuda.get_current_stream().synchronize()
        recorded = self._events[: 1 + EMPTY_SPANS + len(self._spans)]
        seconds = [cupy.cuda.get_elapsed_time(*pair) / 1e3 for pair in pairwise(recorded)]
        self._empty_s += seconds[:EMPTY_SPANS]
        self._timed += zip(self._spans, seconds[EMPTY_SPANS:], strict=True)
        self._spans, self._room = [], STRETCH
        self._stretch += 1

    def _add_up(self) -> None:
        profile, empty_s = self._profile, median(self._empty_s)
        for (call, stage), span_s in self._timed:
            seconds = max(span_s - empty_s, 0)
            profile.calls[call] += seconds
            if stage is not None:
                profile.stages[call][stage] = profile.stages[call].get(stage, 0) + seconds
        profile.total = sum(profile.calls)


def check_timers(device: Device, timeline: Timeline) -> list[TimerCheck]:
    spin(0)  # loads the kernel
    best: dict[str, TimerCheck] = {}
    for _ in range(ATTEMPTS):
        for check in _attempt(device, timeline):
            if check.what not in best or not best[check.what].passed:
                best[check.what] = check
        if all(check.passed for check in best.values()):
            break
    return list(best.values())


def _attempt(device: Device, timeline: Timeline) -> list[TimerCheck]:
    def two_stages() -> None:
        spin(MEDIUM_S)
        timeline.lap("first")
        spin(2 * MEDIUM_S)
        timeline.lap("second")

    def many_stages() -> None:
        for _ in range(2 * STRETCH):
            spin(SHORT_S)
            timeline.lap("each")

    long: Call = partial(spin, LONG_S)
    calls: list[Call] = [partial(spin, SHORT_S), long, two_stages, many_stages]
    layers, stages = device.profile_calls(calls).calls, device.profile(calls).stages
    many, many_s, many_slack_s = 2 * STRETCH, 2 * STRETCH * SHORT_S, STRETCH * EVENT_SLACK_S
    checks = [
        _judged("a short layer", SHORT_S, layers[0], EVENT_SLACK_S),
        _judged("a long layer", LONG_S, layers[1], EVENT_SLACK_S),
        _judged("a first stage", MEDIUM_S, stages[2]["first"], EVENT_SLACK_S),
        _judged("a second stage", 2 * MEDIUM_S, stages[2]["second"], EVENT_SLACK_S),
        _judged(f"{many} stages", many_s, stages[3]["each"], many_slack_s),
        _judged(f"a layer of {many} stages", many_s, layers[3], many_slack_s),
        _judged("a whole pass", LONG_S, device.wall_time([long]), HOST_SLACK_S),
    ]
    if device.options.gpu_launch == GRAPH:
        replayed_s = device.wall_time(device.capture([[long, long]]))
        checks.append(_judged("a replayed pass", 2 * LONG_S, replayed_s, HOST_SLACK_S))
    return checks


def _judged(what: str, known_s: float, measured_s: float, slack_s: float) -> TimerCheck:
    return TimerCheck(what, known_s, measured_s, SHARE_ALLOWED * known_s + slack_s)
