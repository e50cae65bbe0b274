"""Times one iteration of a bound net, for the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import TypeVar

from layertime.backends.device import Call, Profile, Readings
from layertime.binding.bound import BoundNet
from layertime.binding.passes import Passes
from layertime.measure import warnings
from layertime.measure.recording import to_result
from layertime.measure.schedule import Iteration
from layertime.options.records import EAGER, GRAPH, DeviceOptions
from layertime.results.result import Result
from layertime.support.gc_pause import collector_paused
from layertime.verify.net import Findings
from layertime.verify.replay import capture_and_check
from layertime.verify.values import about_values

SHORT_S = 0.1  # a longer pass hardly feels whose values the caches held as it began
Found = TypeVar("Found")


class Sampler(Passes):
    def __init__(self, net: BoundNet, findings: Findings | None = None) -> None:
        super().__init__(net)
        self.findings = findings or Findings()  # for its result
        self.races_a_runtime = False  # then it starts as warm as that one does
        self.why_eager = ""  # if it was to replay graphs, and does not
        self.device, self._left_threads_busy = net.device, False

    def look(self) -> list[str]:
        """An untimed iteration. Gives warnings about its values."""
        return about_values(self)

    def sample(self) -> Iteration:
        return when_warm(self._sample) if self.races_a_runtime else self._sample()

    def _sample(self) -> Iteration:
        device = self.net.device
        with self.net.running(), collector_paused():
            if device.profiling_disturbs:
                forward, backward = self._in_separate_passes()
            else:
                forward, backward = self._profiled(device.profile)
        forward.leave_out_unbilled()
        backward.leave_out_unbilled()
        return forward, backward

    def _in_separate_passes(self) -> Iteration:
        """So that no stage's timer is in a layer's time, and no layer's in the total."""
        device = self.net.device
        self.load_kernels()
        with_stages = self._profiled(device.profile)
        iteration = self._profiled(device.profile_calls)
        self.restore()
        launched = self.replays or self.eager
        for profile, staged, calls in zip(iteration, with_stages, launched, strict=True):
            profile.take_stages(staged)
            profile.total = device.wall_time(calls)
        return iteration

    def _profiled(self, profile: Callable[[list[Call]], Profile]) -> Iteration:
        self.restore()
        forward, backward = self.eager
        return profile(forward), profile(backward)

    def settle(self) -> None:
        """So that the next net does not pay for this one's threads."""
        self._left_threads_busy |= self.device.settle()

    def meter(self) -> Readings:
        return self.device.measure_energy(self.calls(), self.net.plan.batch or 1)

    def result(self, iterations: Sequence[Iteration]) -> Result:
        self.clear_given_diffs()
        result = to_result(self.net, self.findings, iterations)
        if self.why_eager:
            result.settings.launch, result.settings.why_eager = EAGER, self.why_eager
        result.warnings += warnings.about_faults(self.net)
        result.notes += warnings.about_refusals(self.net)
        result.notes += [warnings.BUSY_THREADS] * self._left_threads_busy
        return result


def when_warm(iteration: Callable[[], Found]) -> Found:
    """A short one runs twice, since what ran before has pushed its weights out of the caches."""
    start = perf_counter()
    found = iteration()
    return iteration() if perf_counter() - start < SHORT_S else found


def launch_alike(rivals: Iterable[DeviceOptions]) -> bool:
    """Whether one that has to run eagerly makes all do so: unless launching is what is compared."""
    return all(options.gpu_launch != EAGER for options in rivals)


def capture_graphs(samplers: Sequence[Sampler], why_eager: str = "") -> None:
    """`why_eager` is the reason of a rival that is timed apart from these, if it has one."""
    are_alike = launch_alike(sampler.net.device.options for sampler in samplers)
    asking = [sampler for sampler in samplers if sampler.net.device.options.gpu_launch == GRAPH]
    for sampler in asking:
        if not why_eager:
            sampler.why_eager = capture_and_check(sampler)
            why_eager = sampler.why_eager if are_alike else ""
    for sampler in asking if why_eager else ():
        sampler.replays = []
        sampler.why_eager = sampler.why_eager or f"rivals launch alike, and {why_eager}"
