"""A plan bound to a device: an array for every blob and a kernel for every layer."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from layertime.backends.device import Call, Device
from layertime.backends.kernel import AnyKernel, Tensors
from layertime.backends.plain import Plain
from layertime.errors import OutOfMemoryError
from layertime.graph.plan import Plan, Step, Weight
from layertime.layers.base import Array
from layertime.runtime.arrays import Arrays
from layertime.runtime.devices import open_device
from layertime.runtime.footprint import fitted_kernels, footprint, remedy, total_bytes
from layertime.runtime.search import Progress, choose_engines
from layertime.runtime.synthetic import fill, root_mean_square
from layertime.settings import Settings

TOLERATED_GAIN = 1.2


def silent(task: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


class BoundNet:
    """Filled with synthetic data and ready to run.

    Given the `gains` of a rival, it gets the very same weights. `plain` makes it the reference:
    every layer runs its plain version.
    """

    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        progress: Progress = silent,
        gains: Sequence[float] | None = None,
        plain: bool = False,
    ) -> None:
        self.plan, self.settings = plan, settings
        self.device: Device = open_device(settings)
        limit = self.device.memory_limit()
        self.kernels = fitted_kernels(plan, self.device, limit)
        if plain:
            self.kernels = [Plain(step, self.device) for step in plan.steps]
        self.arrays = Arrays(self.device)
        with self.running():
            if settings.conv == "auto":
                self.kernels = choose_engines(plan, self.arrays, self.kernels, limit, progress)
            self.device.provide(self.kernels)
            self.tensors = [self.arrays.of_step(step) for step in plan.steps]
            self.forward_calls: list[Call] = [
                partial(kernel.forward, tensors) for kernel, tensors in self._bound()
            ]
            self.backward_calls = self._backward_calls()
            self.gains = self._fill(gains, progress)
        self.memory = footprint(plan, self.device, self.kernels)

    def _bound(self) -> list[tuple[AnyKernel, Tensors]]:
        return list(zip(self.kernels, self.tensors, strict=True))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self.device.running():
                yield
        except MemoryError:
            # The estimate said it would fit, so advise on a batch with room to spare.
            estimate = total_bytes(self.plan, self.device, self.kernels)
            advice = remedy(self.plan, self.device, estimate * 2 // 3)
            raise OutOfMemoryError(f"The {self.device.label} ran out of memory. {advice}") from None

    def _backward_calls(self) -> list[Call]:
        """In the order in which they run: the last layer's first."""
        calls: list[Call] = []
        started: set[Weight] = set()
        for kernel, tensors in reversed(self._bound()):
            step, shares = kernel.step, []
            for weight, part in zip(
                step.weights, tensors.gradients[len(step.bottoms) :], strict=True
            ):
                if weight.users > 1 and part is not None:
                    shares.append((self.arrays[weight.diff], part, weight not in started))
                    started.add(weight)
            if shares:
                calls.append(partial(_backward_and_share, kernel, tensors, shares))
            elif step.runs_backward:
                calls.append(partial(kernel.backward, tensors))
        return calls

    def _fill(self, known_gains: Sequence[float] | None, progress: Progress) -> list[float]:
        """Draw inputs and weights, and run forward once, scaling each layer's output to about 1.

        No fixed rule for the weights keeps every net in range: residual sums alone would double
        the variance at each block.
        """
        device, seed = self.device, self.settings.seed
        for index, (edge, values) in enumerate(self.plan.inputs.items()):
            fill(device, self.arrays[edge.data], values, (seed, 0, index))
        gains: list[float] = []
        drawn: set[Weight] = set()
        for index, (kernel, tensors) in enumerate(self._bound()):
            progress("setting up", index, len(self.kernels))
            step, gain = kernel.step, known_gains[index] if known_gains else 1.0
            fresh = [i for i, weight in enumerate(step.weights) if weight not in drawn]
            drawn.update(step.weights)
            self._draw_params(step, index, fresh, gain)
            kernel.prepare(tensors)
            kernel.forward(tensors)
            if step.layer.linear and 0 in fresh and not known_gains:
                size = root_mean_square(device, tensors.y)
                if 1e-30 < size < 1e30 and abs(math.log(size)) > math.log(TOLERATED_GAIN):
                    gain = 1 / size
                    self._draw_params(step, index, fresh, gain)
                    kernel.forward(tensors)
            gains.append(gain)
            for edge in filter(lambda edge: edge.loss_weight, step.tops):
                device.upload(self.arrays[edge.diff], np.full(edge.shape, edge.loss_weight))
        progress("setting up", len(gains), len(gains))
        return gains

    def _draw_params(self, step: Step, index: int, which: list[int], gain: float) -> None:
        for i in which:
            array, values = self.arrays[step.weights[i].data], step.layer.params[i].values
            fill(self.device, array, values, (self.settings.seed, 1, index, i), gain)

    def run(self, calls: Sequence[Call]) -> None:
        with self.running():
            for call in calls:
                call()


def _backward_and_share(
    kernel: AnyKernel, tensors: Tensors, shares: list[tuple[Array, Array, bool]]
) -> None:
    kernel.backward(tensors)
    for total, part, first in shares:
        kernel.device.accumulate(total, part, first)
