"""Times one iteration in another runtime, for the loop."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from layertime.backends.cpu.blas_threads import wait_for_other_threads
from layertime.backends.device import DTYPES, Profile, Readings
from layertime.binding.memory import least_bytes, open_device, refusal
from layertime.graph.plan import Plan, Step
from layertime.graph.planner import make_plan
from layertime.measure.recording import digest_of, facts_of, whole_run
from layertime.measure.sampler import when_warm
from layertime.measure.schedule import Iteration
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions
from layertime.results.result import LayerResult, Result, Timing
from layertime.runtimes.base import Row, Runner
from layertime.runtimes.opening import Opening
from layertime.support.gc_pause import collector_paused
from layertime.support.progress import Progress


@dataclass
class _RuntimeProfile(Profile):
    rows: dict[str, float] = field(default_factory=dict)


@contextlib.contextmanager
def runtime_sampler(
    plan: Plan, options: DeviceOptions, progress: Progress
) -> Iterator[RuntimeSampler]:
    cpu = open_device(DeviceOptions(threads=options.threads))
    opening = Opening(options, cpu)
    opening.require_runtime()
    progress(f"loading {options.runtime}", 0, 1)
    digest = digest_of(plan)  # of the model as it was given, which an exporter may rewrite
    if is_native := opening.is_native(plan):
        # What our own kernels would need is a fair guess, and a refusal beats being killed.
        if options.gpu is None and (needed := least_bytes(plan, cpu)) > cpu.memory_limit():
            raise refusal(plan, cpu, needed, cpu.memory_limit())
        runner, plan = opening.native(plan)
    else:
        if plan.spec and plan.options.only_describes:  # a translation needs every layer
            whole = replace(plan.options, skip_unsupported=False, only_describes=False)
            plan = make_plan(plan.spec, whole)
        runner = opening.translated(set_up(plan, cpu.options, progress))
    with contextlib.closing(runner):
        yield RuntimeSampler(runner, plan, options, is_native, digest)


class RuntimeSampler:
    """A sample is two iterations: one under the profiler for the rows, and one for the totals."""

    def __init__(
        self,
        runner: Runner,
        plan: Plan,
        options: DeviceOptions,
        is_native: bool,
        digest: str | None,
    ) -> None:
        self._runner, self._plan, self._options, self._is_native = runner, plan, options, is_native
        self.device, self._digest = open_device(options), digest

    def look(self) -> list[str]:
        """Its values are the runtime's own affair, so this only warms it up."""
        self.sample()
        return []

    def sample(self) -> Iteration:
        with collector_paused():
            rows = when_warm(self._runner.profile)
            forward, backward = when_warm(self._runner.run)
        return _RuntimeProfile(forward, [], [], rows=rows.forward), _RuntimeProfile(
            backward, [], [], rows=rows.backward
        )

    def settle(self) -> None:
        wait_for_other_threads()

    def meter(self) -> Readings:
        def iteration() -> None:
            self._runner.run()

        return self.device.measure_energy([iteration], self._plan.batch or 1)

    def result(self, iterations: Sequence[Iteration]) -> Result:
        plan, options, shared = self._plan, self._options, self._plan.shared_parameters()
        layers = []
        for row in self._runner.rows():
            layers.append(layer := self._layer(row, iterations))
            layer.shared_parameters = sum(shared[step] for step in row.steps)
        result = whole_run(plan, options, self.device, iterations, layers)
        settings, result.net.digest = result.settings, self._digest
        settings.conv, settings.layout, settings.launch = options.runtime, None, None
        settings.translated = result.was_checked = not self._is_native
        result.machine[options.runtime] = self._runner.version
        if self._is_native:
            result.net.skipped = []
            if plan.options.backward != "none":
                settings.gradients = "all" if any(x.backward for x in layers) else "none"
            if options.precision == "fp32":  # as in a quantised file, or a module in bf16
                settings.precision = plan.origin.stored_precision or options.precision
        return result

    def _layer(self, row: Row, iterations: Sequence[Iteration]) -> LayerResult:
        forwards, backwards = (
            [
                1e3 * each.rows.get(row.name, 0)
                for each in passes
                if isinstance(each, _RuntimeProfile)
            ]
            for passes in zip(*iterations, strict=True)
        )
        layer = LayerResult(
            name=row.name, type=row.type, module=row.module, forward=Timing(samples_ms=forwards)
        )
        if steps := row.steps:
            layer = replace(facts_of(steps, layer.forward), name=row.name, module=row.module)
            self._count(layer.forward, steps, backward=False)
        if any(backwards) or any(step.runs_backward for step in steps):
            layer.backward = Timing(samples_ms=backwards)
            if steps:
                self._count(layer.backward, [step for step in steps if step.runs_backward], True)
        layer.engine = self._options.runtime
        return layer

    def _count(self, timing: Timing, steps: list[Step], backward: bool) -> None:
        works = [step.backward_work() if backward else step.forward_work() for step in steps]
        values = sum(work.values for work in works)
        if steps[1:] and not backward:  # what passes between fused layers never reaches memory
            made, read = (
                {e for step in steps for e in getattr(step, side)} for side in ("tops", "bottoms")
            )
            values = sum(math.prod(edge.shape) for edge in made ^ read) + sum(
                s.parameters for s in steps
            )
        timing.flops = sum(work.flops for work in works)
        timing.bytes = values * np.dtype(DTYPES[self._options.precision]).itemsize
