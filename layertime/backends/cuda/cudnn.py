"""Convolution by cuDNN, with the fastest algorithm for each of the three products."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.cuda.convolution import ConvolutionKernel
from layertime.backends.cuda.cudnn_library import (
    CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
    DIRECTIONS,
)
from layertime.backends.cuda.cudnn_search import Choice, Descriptors, Operands
from layertime.backends.cuda.launcher import is_rehearsal
from layertime.backends.device import UNLIMITED, Call
from layertime.backends.kernel import Stages, UnsupportedError
from layertime.backends.stages import bias_stage, unlowered_work
from layertime.errors import RunError
from layertime.graph.plan import Step
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution, ConvShape
from layertime.layers.work import Work
from layertime.units import bytes_text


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
