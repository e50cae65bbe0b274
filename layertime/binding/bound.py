"""A plan bound to a device: an array for every blob and a kernel for every layer."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Sequence
from functools import partial

import numpy as np

from layertime.backends.device import Call, Device
from layertime.backends.kernel import AnyKernel
from layertime.binding import memory
from layertime.graph.plan import Plan, Slot, Step, Weight
from layertime.layers.base import Array, Tensors


class SlotArrays(dict[Slot, Array]):
    """Allocates each array when it is first asked for, so unused gradients take no memory."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device

    def __missing__(self, slot: Slot) -> Array:
        if slot.viewed and (slot.viewed.shape, slot.viewed.layout) == (slot.shape, slot.layout):
            self[slot] = self[slot.viewed]  # it may be an image of any size
        elif slot.viewed:
            # Laid out anew, so that axes of length 1 get the strides that kernels expect.
            self[slot] = self.device.laid_out(self[slot.viewed].reshape(-1), slot)
        else:
            self[slot] = self.device.zeros(slot)
        return self[slot]

    def share(self, plan: Plan) -> None:
        """Allocate the block in which the plan's short-lived arrays take turns."""
        if plan.offsets:
            block = self.device.zeros(Slot((plan.block_size(plan.offsets),)))
            for slot, offset in plan.offsets.items():
                self[slot] = self.device.laid_out(block[offset : offset + slot.size], slot)

    def of_step(self, step: Step) -> Tensors:
        params = zip(step.weights, step.layer.params, strict=True)
        return Tensors(
            xp=self.device.xp,
            uniform=self.device.uniform,
            bottoms=[self[edge.data] for edge in step.bottoms],
            tops=[self[edge.data] for edge in step.tops],
            params=[self[weight.data].reshape(param.shape) for weight, param in params],
            top_diffs=[self[edge.diff] for edge in step.tops if step.runs_backward],
            bottom_diffs=[self[slot] if slot else None for slot in step.bottom_diffs],
            param_diffs=[self[slot] if slot else None for slot in step.param_diffs],
        )


class BoundNet:
    """`measure/setup.py` makes one. Each dict of calls is in the order in which they run."""

    def __init__(self, plan: Plan, kernels: list[AnyKernel], arrays: SlotArrays) -> None:
        self.plan, self.kernels, self.arrays, self.device = plan, kernels, arrays, arrays.device
        self.tensors = [arrays.of_step(step) for step in plan.steps]
        self.forward_calls: dict[Step, Call] = {
            kernel.step: partial(kernel.forward, t) for kernel, t in self.layers()
        }
        self.backward_calls = self._backward_calls()
        self._with_fixed_weights = [
            pair for pair in self.layers() if pair[0].step.has_fixed_weights
        ]
        self.gains: list[float] = []  # by which each step's synthetic weights were scaled

    @property
    def memory_bytes(self) -> int:
        return memory.total_bytes(self.plan, self.device, self.kernels)

    def layers(self) -> list[tuple[AnyKernel, Tensors]]:
        return list(zip(self.kernels, self.tensors, strict=True))

    def running(self) -> contextlib.AbstractContextManager[None]:
        return memory.running(self.plan, self.device, self.kernels)

    def load_weights(self, changed: Container[Slot]) -> None:
        """After these parameters have changed: fused kernels derive copies from them."""
        calls = [
            partial(kernel.load_weights, t)
            for kernel, t in self._with_fixed_weights
            if _may_differ(kernel.step, changed)
        ]
        if calls:
            self.run(calls)

    def forward(self) -> None:
        self.run(list(self.forward_calls.values()))

    def backward(self) -> None:
        self.run(list(self.backward_calls.values()))

    def run(self, calls: Sequence[Call]) -> None:
        with self.running():
            for call in calls:
                call()

    @contextlib.contextmanager
    def without_traces(self) -> Iterator[None]:
        """Each such pass drops the same values, and leaves running statistics as they were."""
        statistics = [
            (array, np.array(self.device.download(array)))
            for kernel, t in self.layers()
            for param, array in zip(kernel.layer.params, t.params, strict=True)
            if not param.learned
        ]
        self.device.seed(self.plan.options.seed)
        yield
        for array, values in statistics:
            self.device.upload(array, values)

    def visit(self, steps: Container[Step]) -> Iterator[tuple[AnyKernel, Tensors]]:
        """Each of these layers, at a time when its bottoms hold the net's values.

        The caller may then run it, and write its tops and gradients. One that has a backward must
        read its bottoms there, as a convolution does. It costs one forward pass.
        """
        if not self.plan.offsets:
            yield from (pair for pair in self.layers() if pair[0].step in steps)
            self.run(list(self.forward_calls.values()))  # in-place layers must have their say again
            return
        for kernel, t in self.layers():
            if kernel.step in steps and not kernel.step.runs_backward:
                yield kernel, t
            self.forward_calls[kernel.step]()
        # Before its turn, a gradient's memory belongs to other arrays.
        for kernel, t in reversed(self.layers()):
            if kernel.step in steps and kernel.step.runs_backward:
                yield kernel, t

    def _backward_calls(self) -> dict[Step, Call]:
        calls: dict[Step, Call] = {}
        started: set[Weight] = set()
        for kernel, t in reversed(self.layers()):
            step, shares = kernel.step, []
            for weight, part in zip(step.weights, t.param_diffs, strict=True):
                if weight.users > 1 and part is not None:
                    shares.append((self.arrays[weight.diff], part, weight not in started))
                    started.add(weight)
            if shares:
                calls[step] = partial(_backward_and_share, kernel, t, shares)
            elif step.runs_backward:
                calls[step] = partial(kernel.backward, t)
        return calls


def _may_differ(step: Step, changed: Container[Slot]) -> bool:
    """Statistics that are shared may also be moved by the other layer's forward."""
    pairs = zip(step.weights, step.layer.params, strict=True)
    return any(w.data in changed or (w.users > 1 and not param.learned) for w, param in pairs)


def _backward_and_share(
    kernel: AnyKernel, t: Tensors, shares: list[tuple[Array, Array, bool]]
) -> None:
    """Layers that share a parameter add their gradients up."""
    kernel.backward(t)
    for total, part, first in shares:
        kernel.device.accumulate(total, part, first)
