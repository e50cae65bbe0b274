"""Describes a convolution to cuDNN, finds its fastest algorithms, and runs them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import cache, partial
from typing import NamedTuple

import cupy
import numpy as np

from layertime.backends.cuda import cudnn_library as c
from layertime.backends.cuda.cudnn_library import DIRECTIONS, Performance
from layertime.backends.cuda.cudnn_loading import WITHOUT_CUDNN
from layertime.backends.cuda.driver import OLDEST_FOR_NEW_LIBRARIES
from layertime.backends.cuda.startup import reinstall_advice
from layertime.backends.cuda.timeline import Timeline
from layertime.backends.kernel import UnsupportedError
from layertime.errors import RunError
from layertime.layers.base import Array
from layertime.layers.convolution import ConvShape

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
