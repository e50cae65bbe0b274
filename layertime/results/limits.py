"""What limits some layers, if the evidence shows it.

A ceiling gives a least time for each stage, from the work that the kernel declared. That accounts
for as much of the stage's time as it covers. A limit is named only if, over all the stages, it
accounts for about half of the time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from layertime.layers.work import WHOLE
from layertime.options.records import GRAPH
from layertime.results.result import Ceilings, LayerResult, Result, StageWork, Timing

ABOUT_HALF = 0.45
IN_CACHE = 1.1  # a stage this far above the memory ceiling has found some of its data in cache
BEATEN = 2  # a stage this many times as fast as a ceiling is not held back by it


@dataclass(frozen=True)
class Stage:
    name: str
    ms: float
    work: StageWork
    bound: str | None  # "compute" or "memory": the ceiling that gives the longer time
    least_ms: float

    @property
    def share(self) -> float:
        """Of that ceiling."""
        return self.least_ms / self.ms if self.ms else 0

    @property
    def accounted_ms(self) -> float:
        return 0 if self.share > BEATEN else min(self.least_ms, self.ms)


@dataclass(frozen=True)
class Judgement:
    ms: float  # on a GPU, with the time that the card waited for Python
    shares: dict[str, float]  # of that time, for compute, memory and launch

    @property
    def limit(self) -> str | None:
        largest = max(self.shares, key=self.shares.__getitem__)
        return largest if self.shares[largest] >= ABOUT_HALF else None


def stages_of(timing: Timing, ceilings: Ceilings) -> list[Stage]:
    """Each timed stage; or the whole pass as one, if the kernel has none or declared nothing."""
    declared, times = timing.stage_work, timing.stages_ms
    if not declared:
        declared = {WHOLE: StageWork(flops=timing.executed_flops or 0, bytes=timing.bytes or 0)}
    if WHOLE in declared:
        times = {WHOLE: timing.mean_ms}
    stages = []
    for name, ms in times.items():
        work = declared.get(name, StageWork())
        least = {"memory": 1e3 * work.bytes / ceilings.memory_bytes_per_s}
        if not work.may_execute_fewer:
            least["compute"] = 1e3 * work.flops / ceilings.gemm_flops_per_s
        bound = max(least, key=least.__getitem__)
        stages.append(Stage(name, ms, work, bound if least[bound] else None, least[bound]))
    return stages


def judge(layers: Sequence[LayerResult], run: Result) -> Judgement:
    """`layers` are some of `run`'s, which has ceilings."""
    assert run.ceilings is not None
    waiting = _waiting_ms(layers, run)
    accounted = {"compute": 0.0, "memory": 0.0, "launch": waiting}
    for layer in layers:
        for timing in layer.timings:
            for stage in stages_of(timing, run.ceilings.for_layer(layer)):
                if stage.bound:
                    accounted[stage.bound] += stage.accounted_ms
    ms = waiting + sum(layer.mean_ms for layer in layers)
    return Judgement(ms, {name: part / ms if ms else 0 for name, part in accounted.items()})


def _waiting_ms(layers: Sequence[LayerResult], run: Result) -> float:
    """How long a card stood idle because Python queued these layers more slowly than it ran them.

    Behind a long queue nobody waits, so all the layers together get no more than was measured:
    the gap between a whole pass and the card's work.
    """

    def shortfall(some: Sequence[LayerResult]) -> float:
        timings = [timing for layer in some if layer.bytes for timing in layer.timings]
        return sum(max((timing.launch_ms or 0) - timing.mean_ms, 0) for timing in timings)

    own = shortfall(layers)
    if not own or run.settings.launch == GRAPH:
        return 0
    gap = run.mean_ms - sum(layer.mean_ms for layer in run.layers)
    return own * min(max(gap, 0) / shortfall(run.layers), 1)
