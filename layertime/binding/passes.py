"""A bound net's forward and backward as whole passes, which can be repeated at will."""

from __future__ import annotations

from layertime.backends.device import Call, CaptureError
from layertime.binding.bound import BoundNet
from layertime.binding.filling import Stream, fill
from layertime.layers.base import Values


class Passes:
    """Feeds backward with random gradients where no loss does, the same in every iteration."""

    def __init__(self, net: BoundNet) -> None:
        self.net = net
        self.eager = [list(net.forward_calls.values()), list(net.backward_calls.values())]
        self.replays: list[list[Call]] = []  # of forward and of backward, once captured
        self.has_run = False
        self._copies = []
        with net.running():
            for index, (slot, overwritten) in enumerate(net.plan.given_diffs.items()):
                array = net.arrays[slot]
                fill(net.device, array, Values(), (net.plan.options.seed, Stream.GRADIENTS, index))
                if overwritten:  # by an in-place layer, which would compound from pass to pass
                    copy = net.device.zeros(slot)
                    net.device.accumulate(copy, array, first=True)
                    self._copies.append((array, copy))

    def restore(self) -> None:
        for array, copy in self._copies:
            self.net.device.accumulate(array, copy, first=True)

    def calls(self) -> list[Call]:
        """One whole iteration, as it is launched."""
        forward, backward = self.replays or self.eager
        return [self.restore, *forward, *backward]

    def capture(self) -> str:
        """From now on whole passes are replayed from graphs. If not, it gives the reason."""
        net = self.net
        if plugin := next((kernel for kernel in net.kernels if kernel.is_plugin), None):
            return f"{plugin.step.name} calls a plug-in, which a graph cannot replay"
        with net.running():
            self.load_kernels()
            try:
                forward, *backward = net.device.capture([calls for calls in self.eager if calls])
            except CaptureError as error:
                calls = [*net.forward_calls.items(), *net.backward_calls.items()]
                name = next((step.name for step, call in calls if call is error.call), "the net")
                return f"{name} cannot be captured in a graph ({error})"
        self.replays = [[forward], backward]
        return ""

    def load_kernels(self) -> None:
        """A kernel's first launch loads it, which waits for the card and spoils a profile."""
        if not self.has_run:
            self.net.device.wall_time(self.calls())
            self.has_run = True

    def clear_given_diffs(self) -> None:
        with self.net.running():
            for slot in self.net.plan.given_diffs:
                self.net.arrays[slot][...] = 0
