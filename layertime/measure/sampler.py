"""Takes one iteration's samples at a time."""

from __future__ import annotations

from collections.abc import Callable

from layertime.backends.device import Call, Profile
from layertime.gc_pause import collector_paused
from layertime.layers.base import Values
from layertime.runtime.bound import BoundNet
from layertime.runtime.synthetic import Stream, fill

Iteration = tuple[Profile, Profile]  # forward, backward


class Sampler:
    """Feeds backward with random gradients where no loss does, the same in every iteration."""

    def __init__(self, net: BoundNet) -> None:
        self.net = net
        self._forward = list(net.forward_calls.values())
        self._backward = list(net.backward_calls.values())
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

    def calls(self) -> list[Call]:
        """One whole iteration."""
        return [self._restore, *self._forward, *self._backward]

    def look(self, at_values: Callable[[BoundNet], list[str]]) -> list[str]:
        """An untimed iteration, which `at_values` runs."""
        with self.net.running():
            self._restore()
        found = at_values(self.net)
        self._has_run = True
        return found

    def sample(self) -> Iteration:
        device = self.net.device
        with self.net.running(), collector_paused():
            if device.profiling_disturbs and not self._has_run:
                # A kernel's first launch loads it, which waits for the card and spoils a profile.
                device.wall_time(self.calls())
                self._has_run = True
            self._restore()
            forward = device.profile(self._forward)
            backward = device.profile(self._backward)
            if device.profiling_disturbs:
                self._restore()
                forward.total = device.wall_time(self._forward)
                backward.total = device.wall_time(self._backward)
        forward.leave_out_unbilled()
        backward.leave_out_unbilled()
        return forward, backward

    def settle(self) -> None:
        """So that the next net does not pay for this one's threads."""
        self.left_threads_busy |= self.net.device.settle()

    def clear_given_diffs(self) -> None:
        with self.net.running():
            for slot in self.net.plan.given_diffs:
                self.net.arrays[slot][...] = 0
