"""Results as a Chrome trace, which Perfetto opens.

A result holds durations, not clock times. So layers are laid end to end, and a layer's stages,
which really alternate piece by piece on several threads, each show as one total inside it.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from layertime.reports.pages.header import fused_layers, partial_mark
from layertime.reports.pages.verdicts import run_mark
from layertime.results.result import Result

Event = dict[str, Any]


def render(labels: Sequence[str], runs: Sequence[Result], reasons: Sequence[str]) -> str:
    """`reasons` say why a run gets no verdict, if it does not."""
    events: list[Event] = []
    for process, (label, run, why) in enumerate(zip(labels, runs, reasons, strict=True), 1):
        title: Event = {
            "ph": "M",
            "name": "process_name",
            "args": {"name": label + partial_mark(run) + run_mark(why) + _fusion(run)},
        }
        events += [event | {"pid": process, "tid": 1} for event in (title, *_events(run))]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, allow_nan=False) + "\n"


def _fusion(run: Result) -> str:
    count = fused_layers(run)
    return f", {count:,} layers fused" if count else ""


def _span(name: str, category: str, start: int, length: int, **details: Any) -> Event:
    return {"ph": "X", "name": name, "cat": category, "ts": start, "dur": length, "args": details}


def _microseconds(ms: float) -> int:
    """Whole numbers, so that rounding cannot make a span poke out of its parent."""
    return max(round(1e3 * ms), 1)


def _events(run: Result) -> Iterator[Event]:
    now = 0
    for index in range(min(len(layer.forward.samples_ms) for layer in run.layers)):
        for direction, layers in (("forward", run.layers), ("backward", run.layers[::-1])):
            timed = [(layer, timing) for layer in layers if (timing := getattr(layer, direction))]
            if timed:
                length = sum(_microseconds(timing.samples_ms[index]) for _, timing in timed)
                yield _span(f"{direction} {index + 1}", "pass", now, length)
            for layer, timing in timed:
                end = now + _microseconds(timing.samples_ms[index])
                facts = {"type": layer.type, "engine": layer.engine, "flops": timing.flops}
                if layer.members:
                    facts["members"] = layer.members
                yield _span(layer.name, direction, now, end - now, **facts)
                for stage, samples in timing.stage_samples_ms.items():
                    if length := min(round(1e3 * samples[index]), end - now):
                        yield _span(stage, "stage", now, length)
                        now += length
                now = end
