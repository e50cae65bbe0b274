"""Set-up in int8: the scales come from a pass in fp32, which the error is also measured against."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from layertime.backends.kernel import AnyKernel
from layertime.binding.bound import BoundNet, SlotArrays
from layertime.binding.filling import fill_net, sample
from layertime.errors import InputError
from layertime.graph.plan import Edge, Plan
from layertime.layers.base import Array, Tensors
from layertime.support.progress import Progress, silent
from layertime.support.units import listing

# Another batch's largest input may be this many times the calibrated one before we warn. Below
# the lower bound, half of the eight bits go unused.
LEAST_REACH, MOST_REACH = 1 / 16, 2


class QuantizedNet(BoundNet):
    """Its int8 kernels keep scales and 8-bit weights, which `forward` keeps up to date.

    The calls that are timed do not look at the parameters, so call `get_ready` before them.
    """

    def __init__(self, plan: Plan, kernels: list[AnyKernel], arrays: SlotArrays) -> None:
        super().__init__(plan, kernels, arrays)
        # Samples of the int8 layers' outputs and the net's: in int8, and in fp32.
        self.samples: dict[Edge, tuple[Array, Array]] = {}
        # None until a user's data has been calibrated on, since set-up's is only synthetic.
        self._fingerprints: list[int] | None = None

    def forward(self) -> None:
        with self.running():
            if self._is_stale():
                with self.without_traces():
                    self._pass_in_fp32(calibrating=True)
            quantizing = [kernel for kernel in self.kernels if kernel.in_fp32]
            survey = self.device.survey(len(quantizing))
            for kernel, t in self.layers():
                if kernel.in_fp32:
                    survey.add(t.x)
                kernel.forward(t)
            self._fingerprints = self._fingerprints_now()  # BatchNorm may have moved its own
            _warn_of_ranges(quantizing, [summary.largest for summary in survey.read()])

    def backward(self) -> None:
        raise InputError("A net in int8 has no backward pass.", remedy="Use another precision.")

    def get_ready(self) -> None:
        """Calibrates if that is due, and compares with fp32 on the data that the net holds."""
        with self.running():
            self.compare_with_fp32(calibrating=self._is_stale())
            self._fingerprints = self._fingerprints_now()

    def compare_with_fp32(self, calibrating: bool) -> None:
        with self.running():
            with self.without_traces():
                exact = self._pass_in_fp32(calibrating)
            with self.without_traces():
                for kernel, t in self.layers():
                    kernel.forward(t)
                    for edge, values in self._sampled(kernel, t).items():
                        self.samples[edge] = (values, exact[edge])

    def _pass_in_fp32(self, calibrating: bool) -> dict[Edge, Array]:
        samples: dict[Edge, Array] = {}
        for kernel, t in self.layers():
            if calibrating:
                kernel.prepare(t)
            (kernel.in_fp32 or kernel).forward(t)
            samples |= self._sampled(kernel, t)
        return samples

    def _sampled(self, kernel: AnyKernel, t: Tensors) -> dict[Edge, Array]:
        return {
            edge: sample(self.device, top)
            for edge, top in zip(kernel.step.tops, t.tops, strict=True)
            if kernel.in_fp32 or edge in self.plan.outputs
        }

    def _is_stale(self) -> bool:
        """Any layer's parameters count, because they decide the range of later layers' inputs."""
        return self._fingerprints != self._fingerprints_now()

    def _fingerprints_now(self) -> list[int]:
        weights = self.plan.weights()
        survey = self.device.survey(len(weights))
        for weight in weights:
            survey.add(self.arrays[weight.data])
        return [summary.fingerprint for summary in survey.read()]


def fill_and_calibrate(
    net: BoundNet, known_gains: Sequence[float] | None = None, progress: Progress = silent
) -> list[float]:
    """`fill_net` for any precision. An int8 net gets the weights that it would get in fp32."""
    if not isinstance(net, QuantizedNet):
        return fill_net(net, known_gains, progress)
    kernels = [kernel.in_fp32 or kernel for kernel in net.kernels]
    gains = fill_net(BoundNet(net.plan, kernels, net.arrays), known_gains, progress)
    net.compare_with_fp32(calibrating=True)
    return gains


def _warn_of_ranges(kernels: list[AnyKernel], reached: list[float]) -> None:
    strays = [
        (kernel, largest)
        for kernel, largest in zip(kernels, reached, strict=True)
        if largest != 0
        and not LEAST_REACH * kernel.input_range <= largest <= MOST_REACH * kernel.input_range
    ]
    if strays:
        first, largest = strays[0]
        warnings.warn(
            f"The inputs of {listing([kernel.step.name for kernel, _ in strays])} do not suit the "
            f"int8 scales: {first.step.name}'s reach {largest:.3g}, and it was calibrated for "
            f"{first.input_range:.3g}. Make a new Net, and give its first forward typical inputs.",
            stacklevel=4,
        )
