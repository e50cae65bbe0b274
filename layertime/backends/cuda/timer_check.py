"""Tests a GPU's timers against kernels whose length is known."""

from __future__ import annotations

from functools import partial

from layertime.backends.cuda.timeline import STRETCH, Timeline, spin
from layertime.backends.device import Call, Device, TimerCheck
from layertime.options import GRAPH

SHORT_S, MEDIUM_S, LONG_S = 0.0002, 0.002, 0.02
SHARE_ALLOWED = 0.05
# What a launch and an event may add; waking the host may take far longer.
EVENT_SLACK_S, HOST_SLACK_S = 50e-6, 1e-3
ATTEMPTS = 10  # another program on the card lengthens some, but a broken timer fails them all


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
