"""Times rivals in turn. Those that run one model get the same data and weights."""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from layertime.binding.memory import choose_kernels, open_device, total_bytes
from layertime.errors import Interrupted, partial_as
from layertime.graph.plan import Plan
from layertime.graph.planner import with_fusion
from layertime.measure.ceilings import between_ceilings
from layertime.measure.runtime_sampler import runtime_sampler
from layertime.measure.sampler import Sampler, launch_alike
from layertime.measure.schedule import Iteration, Race, Schedule
from layertime.measure.setup import set_up
from layertime.measure.timing import AnySampler, time_in_turn
from layertime.options.engines import DEFAULT_ENGINE, ENGINES, OURS, PRECISIONS
from layertime.options.records import DeviceOptions, device_kind
from layertime.results.comparison import Comparison
from layertime.results.result import SETTLED, Result
from layertime.support.progress import Progress, silent
from layertime.support.units import ceil_div
from layertime.verify.net import Findings, Scope, verify_net
from layertime.verify.values import RivalOutputs

BLOCKS = 3
FUSION_LABELS = {False: "unfused", True: "fused"}


@dataclass(frozen=True)
class Rival:
    label: str
    options: DeviceOptions
    plan: Plan | None = None  # if the rivals run different models
    fuse: bool | None = None  # if the rivals differ in that


def combine_rivals(
    base: DeviceOptions,
    gpus: Sequence[int | None],
    engines: Sequence[str | None],
    precisions: Sequence[str],
    layouts: Sequence[str | None] = (None,),
    launches: Sequence[str | None] = (None,),
    fusions: Sequence[bool] = (),
) -> list[Rival]:
    """Every combination that exists, labelled by what varies. A device skips another's engines."""
    combinations = list(itertools.product(gpus, engines, precisions))
    has_both_kinds = len({device_kind(gpu) for gpu in gpus}) > 1
    if has_both_kinds:
        combinations = [each for each in combinations if not _is_foreign(*each)] or combinations
    labels, options = [], []
    for gpu, engine, precision in combinations:
        words = []
        if len(gpus) > 1:
            words.append("cpu" if gpu is None else f"gpu {gpu}")
        if len(engines) > 1 or max(map(len, (gpus, precisions, layouts, launches, fusions))) == 1:
            words.append(engine or DEFAULT_ENGINE)
        if len(precisions) > 1:
            words.append(precision)
        is_beside_a_gpu = has_both_kinds and gpu is None  # then the CPU runs once, in its own way
        ways = [(None, None)] if is_beside_a_gpu else itertools.product(layouts, launches)
        for layout, launch in ways:
            varied = [way for way, of in ((layout, layouts), (launch, launches)) if way and of[1:]]
            labels.append(" ".join([*words, *varied]))
            own = replace(base, gpu=gpu, layout=layout, launch=launch)
            options.append(replace(own, conv=engine, precision=precision))
    rivals = [Rival(*pair) for pair in zip(labels, options, strict=True)]
    if len(fusions) > 1:
        rivals = [
            replace(rival, label=f"{rival.label} {FUSION_LABELS[fuse]}".lstrip(), fuse=fuse)
            for rival in rivals
            for fuse in fusions
        ]
    return rivals


def _is_foreign(gpu: int | None, engine: str | None, precision: str) -> bool:
    """False for a name that no device knows, which `DeviceOptions` will refuse."""
    kind = device_kind(gpu)
    if engine in ENGINES and kind not in ENGINES[engine].kernels:
        return True
    return precision in PRECISIONS["gpu"] and precision not in PRECISIONS[kind]


def time_rivals(
    plan: Plan,
    rivals: Sequence[Rival],
    schedule: Schedule,
    progress: Progress = silent,
    seeks_leader: bool = False,
) -> Comparison:
    """All at once, one iteration each in turn; or in blocks, if they do not fit together."""
    for rival in rivals:
        rival.options.check_can_compute((rival.plan or plan).options)
    nets = _RivalNets([rival.plan or plan for rival in rivals], rivals, progress)
    together = _fit_together(nets.plans, rivals)
    batches = [own.batch or 1 for own in nets.plans]
    schedule = schedule.for_race(Race(batches, seeks_leader))

    def run() -> list[Result]:
        if together:
            with contextlib.ExitStack() as stack:
                samplers = [nets.build(index, stack) for index in range(len(rivals))]
                return time_in_turn(samplers, schedule, progress)
        return _time_in_blocks(nets, schedule)

    def comparison(runs: list[Result]) -> Comparison:
        errors = [nets.differences[index] for index in range(len(runs))]
        end = runs[0].settings
        return Comparison(
            labels=[rival.label for rival in rivals],
            runs=runs,
            interleaved=together,
            looks=schedule.looks(end.iterations, end.stopped_by == SETTLED) if together else 0,
            output_differences=[[None if e == math.inf else e for e in own] for own in errors],
            not_finite=[[place for place, e in enumerate(own) if e == math.inf] for own in errors],
            warnings=[text for each in nets.outputs.values() for text in each.warnings],
        )

    with partial_as(comparison):
        return comparison(between_ceilings([rival.options for rival in rivals], run))


def _fit_together(plans: Sequence[Plan], rivals: Sequence[Rival]) -> bool:
    room: dict[str, int] = {}
    for plan, rival in zip(plans, rivals, strict=True):
        device = open_device(rival.options)
        needed = total_bytes(plan, device, choose_kernels(plan, device))
        room[device.label] = room.get(device.label, device.memory_limit()) - needed
    return len(rivals) == 1 or min(room.values()) >= 0


def _time_in_blocks(nets: _RivalNets, schedule: Schedule, why_eager: str = "") -> list[Result]:
    order = list(range(len(nets.rivals)))
    taken: list[list[Iteration]] = [[] for _ in order]
    runs: dict[int, Result] = {}
    limit = schedule.time_limit / BLOCKS / len(order)
    targets: Sequence[int | str] = ["auto"] * BLOCKS
    if isinstance(count := schedule.iterations, int):
        targets = sorted({ceil_div(count * block, BLOCKS) for block in range(1, BLOCKS + 1)})
    try:
        for target in targets:
            block = replace(schedule, iterations=target, time_limit=limit, race=None)
            for index in order:
                gc.collect()  # the previous rival's arrays must go before the next one's come
                with contextlib.ExitStack() as stack:
                    [runs[index]] = time_in_turn(
                        [nets.build(index, stack)], block, nets.progress, [taken[index]], why_eager
                    )
                found = runs[index].settings.why_eager
                if found and not why_eager and launch_alike(rival.options for rival in nets.rivals):
                    return _time_in_blocks(nets, schedule, found)  # earlier ones may have replayed
            order.reverse()
    except KeyboardInterrupt:
        if len(runs) < len(order):
            raise KeyboardInterrupt from None
        raise Interrupted([runs[index] for index in sorted(runs)]) from None
    return [runs[index] for index in sorted(runs)]


class _RivalNets:
    """Of the rivals that run one model, each gets the first one's weights, and is checked."""

    def __init__(self, models: Sequence[Plan], rivals: Sequence[Rival], progress: Progress) -> None:
        self.models, self.rivals, self.progress = models, rivals, progress
        self.plans = [with_fusion(model, r.fuse) for model, r in zip(models, rivals, strict=True)]
        self.differences: dict[int, list[float | None]] = defaultdict(list)  # from the baseline
        self.outputs: dict[int, RivalOutputs] = defaultdict(RivalOutputs)
        self._gains: dict[int, list[float]] = {}  # these two by the first rival of each model
        self._findings: dict[int, Findings] = {}

    def build(self, index: int, stack: contextlib.ExitStack) -> AnySampler:
        """`stack` closes it, if it is another runtime's."""
        rival = self.rivals[index]
        if rival.options.runtime != OURS:
            return stack.enter_context(
                runtime_sampler(self.plans[index], rival.options, self.progress)
            )
        peers = [
            other
            for other, its in enumerate(self.models)
            if its is self.models[index] and self.rivals[other].options.runtime == OURS
        ]
        first = peers[0]
        net = set_up(self.plans[index], rival.options, self.progress, self._gains.get(first))
        self._gains[first] = net.gains
        if index in self._findings or len(peers) == 1:
            # A net in blocks is built many times, and each build may choose other algorithms.
            findings = self._findings.get(index, Findings()) | verify_net(net)
        else:
            findings = verify_net(net, _scope([self.rivals[peer] for peer in peers]), self.progress)
            errors = self.outputs[first].errors_of(net, rival.label, findings)
            self.differences[index] = errors if first == 0 else []
        self._findings[index] = findings
        return Sampler(net, findings)


def _scope(rivals: list[Rival]) -> Scope:
    setups = [(replace(r.options, conv=None, workspace=None, launch=None), r.fuse) for r in rivals]
    return Scope.ENGINES if all(setup == setups[0] for setup in setups) else Scope.EVERY_LAYER
