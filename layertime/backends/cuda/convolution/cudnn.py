"""Convolution by cuDNN, with the fastest algorithm for each of the three products."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import cache, partial
from typing import Any, NamedTuple

import cupy
import numpy as np

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.cuda.convolution import cudnn_library as c
from layertime.backends.cuda.convolution.base import ConvolutionKernel
from layertime.backends.cuda.convolution.cudnn_library import (
    CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
    DIRECTIONS,
    WITHOUT_CUDNN,
    Performance,
)
from layertime.backends.cuda.launcher import is_rehearsal
from layertime.backends.cuda.startup import OLDEST_FOR_NEW_LIBRARIES, reinstall_advice
from layertime.backends.cuda.timeline import Timeline
from layertime.backends.device import UNLIMITED, Call
from layertime.backends.kernel import Stages, UnsupportedError
from layertime.backends.stages import bias_stage, unlowered_work
from layertime.errors import RunError
from layertime.graph.plan import Step
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution
from layertime.layers.window import ConvShape
from layertime.layers.work import Work
from layertime.support.units import bytes_text

# Stored type, computed type, and the math types allowed, of which the first is asked for.
# cuDNN's default lets fp32 use TF32; only FMA forbids that.
MODES = {
    "fp32": (c.DATA_FLOAT, c.DATA_FLOAT, (c.FMA_MATH,)),
    "tf32": (c.DATA_FLOAT, c.DATA_FLOAT, (c.DEFAULT_MATH, c.TENSOR_OP_MATH)),
    "fp16": (c.DATA_HALF, c.DATA_FLOAT, (c.TENSOR_OP_MATH, c.DEFAULT_MATH, c.FMA_MATH)),
    "fp64": (c.DATA_DOUBLE, c.DATA_DOUBLE, (c.DEFAULT_MATH, c.FMA_MATH)),
    "int8": (c.DATA_INT8, c.DATA_INT32, (c.TENSOR_OP_MATH, c.DEFAULT_MATH, c.FMA_MATH)),
}
FIRST_VERSION_WITHOUT_OLD_CARDS = 91100
FINALISTS = 3  # of cuDNN's search, which times each algorithm only once

Operands = Mapping[str, Array]  # x, w and y, or their gradients


class Choice(NamedTuple):
    algorithm: int
    math_type: int
    workspace_bytes: int


@cache
def handle_for(device_number: int) -> c_void_p:
    library, capability = c.library(), int(cupy.cuda.Device(device_number).compute_capability)
    if capability < OLDEST_FOR_NEW_LIBRARIES and library.version >= FIRST_VERSION_WITHOUT_OLD_CARDS:
        raise RunError(
            f"cuDNN {library.version_text} no longer supports compute capability "
            f"{capability / 10}.",
            remedy=f"{reinstall_advice(12)} {WITHOUT_CUDNN}",
        )
    handle = c_void_p()
    library.call("Create", byref(handle))
    return handle


class Descriptors:
    """One convolution as cuDNN sees it. Making one raises `UnsupportedError` if it is refused."""

    def __init__(
        self,
        handle: c_void_p,
        timeline: Timeline,
        conv: ConvShape,
        precision: str,
        channels_last: bool,
    ) -> None:
        self._timeline = timeline
        self.library, self.handle, self.channels_last = c.library(), handle, channels_last
        stored, computed, self.math_types = MODES[precision]
        call, window = self.library.describe, conv.window
        self.operands = {
            "x": self._new("Tensor"),
            "w": self._new("Filter"),
            "y": self._new("Tensor"),
        }
        x, w, y = self.operands.values()
        # Sizes are given in Caffe's order, whichever way the values lie.
        order = c.TENSOR_NHWC if channels_last else c.TENSOR_NCHW
        call("SetTensor4dDescriptor", x, order, stored, *conv.input_shape)
        # cuDNN cannot give 32-bit sums as they are, and as int8 they would be clipped.
        result = c.DATA_FLOAT if stored == c.DATA_INT8 else stored
        call("SetTensor4dDescriptor", y, order, result, *conv.output_shape)
        call("SetFilter4dDescriptor", w, stored, order, *conv.weight_shape)
        self._bias = self._new("Tensor")
        call("SetTensor4dDescriptor", self._bias, order, result, 1, conv.filters, 1, 1)
        self._activations = [self._new("Activation") for _ in range(2)]
        modes = (c.ACTIVATION_IDENTITY, c.ACTIVATION_RELU)
        for descriptor, mode in zip(self._activations, modes, strict=True):
            call("SetActivationDescriptor", descriptor, mode, c.NOT_PROPAGATE_NAN, 0)
        # One for each math type, so that no search changes what another has chosen.
        self.windows = {math_type: self._new("Convolution") for math_type in self.math_types}
        for math_type, descriptor in self.windows.items():
            geometry = (*window.pad, *window.stride, *window.dilation)
            call("SetConvolution2dDescriptor", descriptor, *geometry, c.CROSS_CORRELATION, computed)
            call("SetConvolutionGroupCount", descriptor, conv.groups)
            call("SetConvolutionMathType", descriptor, math_type)
        sizes, asked = [c_int() for _ in range(4)], self.windows[self.math_types[0]]
        call("GetConvolution2dForwardOutputDim", asked, x, w, *map(byref, sizes))
        if tuple(size.value for size in sizes) != conv.output_shape:
            raise UnsupportedError("cuDNN computes another output size")
        self._scalars = np.array([0, 1], np.float64 if precision == "fp64" else np.float32)
        self._zero, self._one = (self._scalars[i:].ctypes.data for i in (0, 1))
        self._choices: dict[tuple[str, int], Choice] = {}
        self._offers: dict[str, list[Choice]] = {}
        # For each direction, the algorithms that a fault, not the shape, rules out; and the status.
        self.faults: dict[str, dict[int, int]] = {direction: {} for direction in DIRECTIONS}

    def _new(self, kind: str) -> c_void_p:
        descriptor = c_void_p()
        self.library.call(f"Create{kind}Descriptor", byref(descriptor))
        weakref.finalize(self, self.library.status, f"Destroy{kind}Descriptor", descriptor)
        return descriptor

    def offer(self, direction: str, algorithm: int, math_type: int) -> Choice | None:
        function, operands, *_ = DIRECTIONS[direction]
        (first, second, out), size = (self.operands[name] for name in operands), c_size_t()
        descriptors = (first, second, self.windows[math_type], out)
        status = self.library.status(
            f"Get{function}WorkspaceSize", self.handle, *descriptors, algorithm, byref(size)
        )
        if status == c.STATUS_SUCCESS:
            return Choice(algorithm, math_type, size.value)
        if not c.is_refusal(status):
            self.faults[direction][algorithm] = status
        return None

    def offers(self, direction: str, limit: int) -> list[Choice]:
        """The algorithms that can run this within `limit` bytes of workspace."""
        function, _, _, names = DIRECTIONS[direction]
        if direction not in self._offers:
            found = [self.offer(direction, n, self.math_types[0]) for n in range(len(names))]
            self._offers[direction] = [offer for offer in found if offer]
        if not self._offers[direction] and (faults := self.faults[direction]):
            raise self.library.failure(f"Get{function}WorkspaceSize", faults[min(faults)])
        return [offer for offer in self._offers[direction] if offer.workspace_bytes <= limit]

    def _pairs(self, direction: str, arrays: Operands) -> list[tuple[c_void_p, int]]:
        return [
            (self.operands[name], arrays[name].data.ptr) for name in DIRECTIONS[direction].operands
        ]

    def fastest(self, direction: str, arrays: Operands, workspace: Array) -> Choice:
        """Times the algorithms, which overwrites the output."""
        key = (direction, workspace.size)
        if key not in self._choices:
            self._choices[key] = self._search(direction, arrays, workspace)
        return self._choices[key]

    def _search(self, direction: str, arrays: Operands, workspace: Array) -> Choice:
        """The quickest of cuDNN's finalists, when each is timed several times."""
        ranked: list[Choice] = []
        unranked: list[Choice] = []  # a time taken with another math type says nothing about ours
        for result in self._ranking(direction, arrays, workspace):
            is_allowed = result.mathType in self.math_types
            math_type = result.mathType if is_allowed else self.math_types[0]
            offer = self.offer(direction, result.algo, math_type)
            if offer and offer.workspace_bytes <= workspace.size:
                (ranked if is_allowed else unranked).append(offer)
        rivals = ranked[:FINALISTS] + [offer for offer in unranked if offer not in ranked]
        return self._timeline.quickest(
            {
                choice: partial(self.run, direction, choice, arrays, workspace)
                for choice in rivals or self.offers(direction, workspace.size)
            }
        )

    def _ranking(self, direction: str, arrays: Operands, workspace: Array) -> list[Performance]:
        """The algorithms that ran in cuDNN's own search, the fastest first."""
        first, second, out = self._pairs(direction, arrays)
        window = self.windows[self.math_types[0]]
        function, _, _, names = DIRECTIONS[direction]
        results, count = (Performance * (4 * len(names)))(), c_int()
        self.library.call("SetStream", self.handle, cupy.cuda.get_current_stream().ptr)
        self.library.call(
            f"Find{function}AlgorithmEx", self.handle, *first, *second, window, *out,
            len(results), byref(count), results, workspace.data.ptr, workspace.size,
        )  # fmt: skip
        return [result for result in results[: count.value] if result.status == c.STATUS_SUCCESS]

    def run(self, direction: str, choice: Choice, arrays: Operands, workspace: Array) -> None:
        first, second, out = self._pairs(direction, arrays)
        self.library.call("SetStream", self.handle, cupy.cuda.get_current_stream().ptr)
        self.library.call(
            DIRECTIONS[direction].function, self.handle, self._one, *first, *second,
            self.windows[choice.math_type], choice.algorithm, workspace.data.ptr, workspace.size,
            self._zero, *out,
        )  # fmt: skip

    def run_fused(
        self, choice: Choice, arrays: Operands, rectifies: bool, workspace: Array
    ) -> None:
        """Forward, then the bias b, a blob z unless it is None, and perhaps ReLU, in one call.

        Only trying tells whether cuDNN takes it, so this may raise `UnsupportedError`.
        """
        x, w, y = self._pairs("forward", arrays)
        z = (self._zero, *y) if arrays["z"] is None else (self._one, y[0], arrays["z"].data.ptr)
        self.library.call("SetStream", self.handle, cupy.cuda.get_current_stream().ptr)
        self.library.describe(
            "ConvolutionBiasActivationForward", self.handle, self._one, *x, *w,
            self.windows[choice.math_type], choice.algorithm, workspace.data.ptr, workspace.size,
            *z, self._bias, arrays["b"].data.ptr, self._activations[rectifies], *y,
        )  # fmt: skip


class Products:
    """Some of one layer's products. Making it raises `UnsupportedError` if cuDNN refuses one."""

    def __init__(self, kernel: GpuKernel[Any], conv: ConvShape, directions: list[str]) -> None:
        self.kernel, self.directions, device = kernel, directions, kernel.device
        limit = min(device.workspace_limit(), device.scratch_budget)
        try:
            with device.running():
                self.descriptors: Descriptors = device.descriptors(conv, kernel.precision)
                offers = [self.descriptors.offers(each, limit) for each in directions]
        except UnsupportedError:
            raise
        except RunError as error:
            raise self._in_this_layer(error) from None
        if not all(self.descriptors.offers(each, UNLIMITED) for each in directions):
            order = "channels-last" if self.descriptors.channels_last else "in Caffe's order"
            raise UnsupportedError(f"no algorithm for this shape in {kernel.precision}, {order}")
        if not all(offers):
            raise UnsupportedError(f"no algorithm within {bytes_text(limit)} of workspace")
        most = max(offer.workspace_bytes for each in offers for offer in each)
        self.workspace = kernel.scratch(max(most, 1), dtype=np.uint8)

    def choose(self, operands: Mapping[str, Operands]) -> None:
        """Searches, which overwrites the outputs, and has the kernel report the choices."""
        try:
            self.choices = {
                each: self.descriptors.fastest(each, operands[each], self.workspace.array)
                for each in self.directions
            }
        except RunError as error:
            raise self._in_this_layer(error) from None
        for direction, choice in self.choices.items():
            self.use(direction, choice)
        self.kernel.faults = [
            f"{DIRECTIONS[direction].name_of(algorithm)} "
            f"({self.descriptors.library.status_name(status)})"
            for direction in self.directions
            for algorithm, status in self.descriptors.faults[direction].items()
        ]

    def use(self, direction: str, choice: Choice) -> None:
        self.choices[direction], kernel = choice, self.kernel
        kernel.algorithms[direction] = name = DIRECTIONS[direction].name_of(choice.algorithm)
        kernel.details[direction] = f"{name}, {bytes_text(choice.workspace_bytes)} workspace"

    def run(self, direction: str, arrays: Operands) -> None:
        if is_rehearsal():
            return
        try:
            self.descriptors.run(direction, self.choices[direction], arrays, self.workspace.array)
        except RunError as error:
            raise self._in_this_layer(error) from None

    def is_direct(self, direction: str) -> bool:
        return not self.kernel.algorithms.get(direction, "").startswith(("FFT", "WINOGRAD"))

    def _in_this_layer(self, error: RunError) -> RunError:
        [problem] = error.problems
        return type(error)(problem.cause, remedy=problem.remedy, layer=self.kernel.step.name)


class OneCall:
    """Under -fuse: the forward product with its bias, a sum and ReLU, as a runtime would ask."""

    def __init__(self, products: Products, rectifies: bool) -> None:
        self.products, self.rectifies = products, rectifies
        self.is_used = False

    def choose(self, arrays: Operands, separately: Call) -> None:
        """It is used if cuDNN takes it, unless that needs a slower algorithm than it saves."""
        products, self.is_used = self.products, False
        best = products.choices["forward"]
        # Without an activation, cuDNN allows only this algorithm.
        plainest = products.descriptors.offer(
            "forward", CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, best.math_type
        )
        rivals: dict[Choice | None, Call] = {}
        for choice in dict.fromkeys([best, plainest] if self.rectifies else [plainest]):
            if choice and choice.workspace_bytes <= products.workspace.array.size:
                with contextlib.suppress(UnsupportedError):
                    self._run(choice, arrays)
                    rivals[choice] = partial(self._run, choice, arrays)
        device = products.kernel.device
        if not (rivals and device.is_under_test):
            rivals[None] = separately
        if winner := device.timeline.quickest(rivals):
            products.use("forward", winner)
            products.kernel.details["epilogue"] = "inside cuDNN's call"
            self.is_used = True

    def run(self, arrays: Operands) -> None:
        self._run(self.products.choices["forward"], arrays)
        self.products.kernel.lap("convolution")

    def _run(self, choice: Choice, arrays: Operands) -> None:
        workspace = self.products.workspace.array
        self.products.descriptors.run_fused(choice, arrays, self.rectifies, workspace)


class Cudnn(ConvolutionKernel):
    """Making one raises `UnsupportedError` for a geometry that cuDNN cannot run."""

    knows_its_flops = False

    @classmethod
    def supports(cls, step: Step) -> bool:
        return type(step.layer) is Convolution and step.layer.is_planar

    def declare(self) -> None:
        super().declare()
        if not self.conv.window.is_even:
            raise UnsupportedError("it cannot pad the two sides of a map unevenly")
        self.directions = ["forward"]
        if self.step.wanted.data:
            self.directions.append("data_gradient")
        if self.step.wanted.weights:
            self.directions.append("weight_gradient")
        self.products = Products(self, self.conv, self.directions)
        self.with_bias = OneCall(self.products, rectifies=False)
        self.may_fuse_bias = self.step.has_fixed_weights and len(self.layer.params) > 1

    def prepare(self, t: Tensors) -> None:
        operands = {
            "forward": {"x": t.x, "w": t.w, "y": t.y},
            "data_gradient": {"x": t.dx, "w": t.w, "y": t.dy},
            "weight_gradient": {"x": t.x, "w": t.dw, "y": t.dy},
        }
        self.products.choose(operands)
        if self.may_fuse_bias:
            self.with_bias.choose(one_call_operands(t), partial(super().forward, t))

    def forward(self, t: Tensors) -> None:
        if self.with_bias.is_used:
            self.with_bias.run(one_call_operands(t))
        else:
            super().forward(t)

    def forward_stages(self) -> Stages:
        product = unlowered_work(self.layer)
        if self.with_bias.is_used:
            return {"convolution": product + Work(values=self.conv.filters)}
        return {"convolution": product} | bias_stage(self.step, backward=False)

    def backward_stages(self) -> Stages:
        products = dict.fromkeys(self.directions[1:], unlowered_work(self.layer))
        return bias_stage(self.step, backward=True) | products

    def executes_declared_flops(self, stage: str) -> bool:
        return self.products.is_direct("forward" if stage == "convolution" else stage)

    def _run(self, direction: str, stage: str, **arrays: Array) -> None:
        self.products.run(direction, arrays)
        self.lap(stage)

    def convolve(self, x: Array, w: Array, y: Array) -> None:
        self._run("forward", "convolution", x=x, w=w, y=y)

    def gradients(self, x: Array, w: Array, dy: Array, dx: Array, dw: Array) -> None:
        if dw is not None:
            self._run("weight_gradient", "weight_gradient", x=x, w=dw, y=dy)
        if dx is not None:
            self._run("data_gradient", "data_gradient", x=dx, w=w, y=dy)


def one_call_operands(t: Tensors, other: Array = None) -> Operands:
    return {"x": t.x, "w": t.w, "b": t.b, "y": t.y, "z": other}
