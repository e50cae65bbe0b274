"""Takes one iteration's samples at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from layertime.backends.device import Call, CaptureError, Profile
from layertime.binding.bound import BoundNet
from layertime.binding.filling import Stream, fill
from layertime.layers.base import Values
from layertime.options.records import EAGER, GRAPH, DeviceOptions
from layertime.support.gc_pause import collector_paused
from layertime.verify.replay import check_replay

Iteration = tuple[Profile, Profile]  # forward, backward


class Sampler:
    """Feeds backward with random gradients where no loss does, the same in every iteration."""

    def __init__(self, net: BoundNet) -> None:
        self.net = net
        self._forward = list(net.forward_calls.values())
        self._backward = list(net.backward_calls.values())
        self._replays: list[list[Call]] = []  # of forward and of backward, once captured
        self.why_eager = ""  # if it was to replay graphs, and does not
        self._copies = []
        self._has_run = False
        self.left_threads_busy = False
        with net.running():
            for index, (slot, overwritten) in enumerate(net.plan.given_diffs.items()):
                array = net.arrays[slot]
                fill(net.device, array, Values(), (net.plan.options.seed, Stream.GRADIENTS, index))
                if overwritten:  # by an in-place layer, which would compound from pass to pass
                    copy = net.device.zeros(slot)
                    net.device.accumulate(copy, array, first=True)
                    self._copies.append((array, copy))

    def _restore(self) -> None:
        for array, copy in self._copies:
            self.net.device.accumulate(array, copy, first=True)

    def _passes(self) -> list[list[Call]]:
        """Forward and backward, as whole passes are launched."""
        return self._replays or [self._forward, self._backward]

    def calls(self) -> list[Call]:
        """One whole iteration."""
        forward, backward = self._passes()
        return [self._restore, *forward, *backward]

    def capture(self) -> None:
        """From now on whole passes are replayed from graphs, or else `why_eager` says why not."""
        net, eager = self.net, self._passes()
        if plugin := next((kernel for kernel in net.kernels if kernel.is_plugin), None):
            self.why_eager = f"{plugin.step.name} calls a plug-in, which a graph cannot replay"
            return
        with net.running():
            self._load_kernels()
            try:
                passes = [calls for calls in (self._forward, self._backward) if calls]
                forward, *backward = net.device.capture(passes)
            except CaptureError as error:
                calls = [*net.forward_calls.items(), *net.backward_calls.items()]
                name = next((step.name for step, call in calls if call is error.call), "the net")
                self.why_eager = f"{name} cannot be captured in a graph ({error})"
                return
            self._replays = [[forward], backward]
            check_replay(net, [[self._restore], *eager], [[self._restore], *self._replays])

    def stay_eager(self, why: str) -> None:
        self._replays, self.why_eager = [], self.why_eager or why

    def _load_kernels(self) -> None:
        """A kernel's first launch loads it, which waits for the card and spoils a profile."""
        if not self._has_run:
            self.net.device.wall_time(self.calls())
            self._has_run = True

    def check_values(self, at_values: Callable[[BoundNet], list[str]]) -> list[str]:
        """An untimed iteration, which `at_values` runs."""
        with self.net.running():
            self._restore()
        found = at_values(self.net)
        self._has_run = True
        return found

    def sample(self) -> Iteration:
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
        self._load_kernels()
        with_stages = self._profiled(device.profile)
        iteration = self._profiled(device.profile_calls)
        self._restore()
        for profile, staged, calls in zip(iteration, with_stages, self._passes(), strict=True):
            profile.take_stages(staged)
            profile.total = device.wall_time(calls)
        return iteration

    def _profiled(self, profile: Callable[[list[Call]], Profile]) -> Iteration:
        self._restore()
        return profile(self._forward), profile(self._backward)

    def settle(self) -> None:
        """So that the next net does not pay for this one's threads."""
        self.left_threads_busy |= self.net.device.settle()

    def clear_given_diffs(self) -> None:
        with self.net.running():
            for slot in self.net.plan.given_diffs:
                self.net.arrays[slot][...] = 0


def launch_alike(rivals: Iterable[DeviceOptions]) -> bool:
    """Whether one that has to run eagerly makes all do so: unless launching is what is compared."""
    return all(options.gpu_launch != EAGER for options in rivals)


def capture_graphs(samplers: Sequence[Sampler], why_eager: str = "") -> None:
    """`why_eager` is the reason of a rival that is timed apart from these, if it has one."""
    are_alike = launch_alike(sampler.net.device.options for sampler in samplers)
    asking = [sampler for sampler in samplers if sampler.net.device.options.gpu_launch == GRAPH]
    for sampler in asking:
        if not why_eager:
            sampler.capture()
            why_eager = sampler.why_eager if are_alike else ""
    for sampler in asking if why_eager else ():
        sampler.stay_eager(f"rivals launch alike, and {why_eager}")
