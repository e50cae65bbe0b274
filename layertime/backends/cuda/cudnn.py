"""Convolution by cuDNN, with the fastest algorithm for each of the three products."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from layertime.backends.cuda.base import GpuKernel
from layertime.backends.cuda.convolution import ConvolutionKernel
from layertime.backends.cuda.cudnn_library import DIRECTIONS
from layertime.backends.cuda.cudnn_search import Descriptors, Operands
from layertime.backends.device import UNLIMITED
from layertime.backends.kernel import Stages, UnsupportedError
from layertime.backends.stages import bias_stage, unlowered_work
from layertime.errors import RunError
from layertime.graph.plan import Step
from layertime.layers.base import Array, Tensors
from layertime.layers.convolution import Convolution, ConvShape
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
        kernel = self.kernel
        for direction, choice in self.choices.items():
            name = DIRECTIONS[direction].name_of(choice.algorithm)
            kernel.algorithms[direction] = name
            kernel.details[direction] = f"{name}, {bytes_text(choice.workspace_bytes)} workspace"
        kernel.faults = [
            f"{DIRECTIONS[direction].name_of(algorithm)} "
            f"({self.descriptors.library.status_name(status)})"
            for direction in self.directions
            for algorithm, status in self.descriptors.faults[direction].items()
        ]

    def run(self, direction: str, arrays: Operands) -> None:
        try:
            self.descriptors.run(direction, self.choices[direction], arrays, self.workspace.array)
        except RunError as error:
            raise self._in_this_layer(error) from None

    def is_direct(self, direction: str) -> bool:
        return not self.kernel.algorithms.get(direction, "").startswith(("FFT", "WINOGRAD"))

    def _in_this_layer(self, error: RunError) -> RunError:
        [problem] = error.problems
        return type(error)(problem.cause, remedy=problem.remedy, layer=self.kernel.step.name)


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

    def prepare(self, t: Tensors) -> None:
        operands = {
            "forward": {"x": t.x, "w": t.w, "y": t.y},
            "data_gradient": {"x": t.dx, "w": t.w, "y": t.dy},
            "weight_gradient": {"x": t.x, "w": t.dw, "y": t.dy},
        }
        self.products.choose(operands)

    def forward_stages(self) -> Stages:
        return {"convolution": unlowered_work(self.layer)} | bias_stage(self.step, backward=False)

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
