"""Activations, alone or after a sum, and which formula of `formulas.cu` each one uses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from layertime.backends.cuda.base import Channels, GpuKernel
from layertime.backends.cuda.kernels.elementwise import weighted_sum
from layertime.backends.cuda.sources import enumerator
from layertime.backends.kernel import UnsupportedError
from layertime.layers import activation, gates
from layertime.layers.activation import Activation, PReLU
from layertime.layers.base import Array, Arrays, Layer, Tensors, nth
from layertime.layers.fused import FusedSum


class Formula(NamedTuple):
    name: str
    a: float = 0
    b: float = 0
    c: float = 0
    functions: tuple[str, ...] = ()  # the transcendental ones that it evaluates

    def arguments(self) -> tuple[int, tuple[float, ...]]:
        """A kernel's `formula` and `settings`."""
        return enumerator(self.name), (self.a, self.b, self.c)


def _power(layer: activation.Power) -> Formula:
    if layer.power == 0:
        return Formula("AFFINE", 0, 1)
    name = {1: "AFFINE", 2: "SQUARE", 0.5: "ROOT"}.get(layer.power, "POWER")
    return Formula(name, layer.scale, layer.shift, layer.power, layer.functions)


def _gelu(layer: gates.GELU) -> Formula:
    if layer.approximate:
        return Formula("GELU_BY_TANH", functions=EXP)
    return Formula("GELU", functions=("erf", "exp"))


EXP = ("exp",)
FORMULAS: dict[type[Layer], Callable[[Any], Formula]] = {
    activation.ReLU: lambda f: Formula("RELU", f.leak, f.ceiling),
    activation.ReLU6: lambda f: Formula("RELU", f.leak, f.ceiling),
    activation.PReLU: lambda f: Formula("RELU", 0, math.inf),  # the kernel reads the leaks
    activation.Sigmoid: lambda f: Formula("SIGMOID", functions=EXP),
    activation.TanH: lambda f: Formula("TANH", functions=("tanh",)),
    activation.AbsVal: lambda f: Formula("ABS"),
    activation.BNLL: lambda f: Formula("SOFTPLUS", functions=("exp", "log")),
    activation.ELU: lambda f: Formula("ELU", f.config["alpha"], functions=EXP),
    activation.Swish: lambda f: Formula("SWISH", f.config["beta"], functions=EXP),
    activation.Mish: lambda f: Formula("MISH", functions=EXP),
    activation.Clip: lambda f: Formula("CLIP", f.low, f.high),
    activation.Threshold: lambda f: Formula("THRESHOLD", f.config["threshold"]),
    activation.Power: _power,
    activation.Exp: lambda f: Formula("EXP", f.rate * f.scale, f.rate * f.shift, functions=EXP),
    activation.Log: lambda f: Formula("LOG", f.scale, f.shift, 1 / f.rate, ("log",)),
    gates.HardSigmoid: lambda f: Formula("HARD_SIGMOID", f.config["alpha"], f.config["beta"]),
    gates.HardSwish: lambda f: Formula("HARD_SWISH"),
    gates.Erf: lambda f: Formula("ERF", functions=("erf", "exp")),
    gates.GELU: _gelu,
}


def has_formula(layer: Layer | None) -> bool:
    return layer is None or type(layer) in FORMULAS


def formula_of(layer: Layer | None) -> Formula:
    if layer is None:
        return Formula("IDENTITY")
    if not has_formula(layer):
        raise UnsupportedError(f"there is no GPU formula for {layer.spec.type}")
    return FORMULAS[type(layer)](layer)


class Chain:
    """y = f((x − mean) · gain + offset + other), on blobs that lie as the kernel's top does."""

    def __init__(self, kernel: GpuKernel[Any], activation: Layer | None) -> None:
        self.kernel, self.formula = kernel, formula_of(activation)
        self.split = kernel.around(kernel.step.tops[0], 1)
        params = activation.params if activation else []
        self.leaks = math.prod(params[0].shape) if params else 1
        if kernel.step.runs_backward:
            self.channels = Channels(kernel, self.split)
            self.leak_sums = kernel.scratch(*self.channels.sums.shape, dtype=kernel.wide)

    def arguments(
        self, x: Array, other: Array = None, leak: Array = None, affine: Arrays = (None,) * 3
    ) -> tuple[Any, ...]:
        """The fields of a `struct Chain`. `affine` is the mean, the gain and the offset."""
        _, channels, inner = self.split
        return x, other, *affine, leak, channels, self.leaks, inner, *self.formula.arguments()

    def forward(self, chain: tuple[Any, ...], y: Array, bias: Array = None) -> None:
        self.kernel.launch.each("chain_forward", y.size, bias, y, *chain)

    def sum_in_slices(self, chain: tuple[Any, ...], dy: Array, dleak: Array, of_z: bool) -> None:
        """Fills `dleak` unless it is None, and with `of_z` the parts of `channels`."""
        launch, channels = self.kernel.launch, self.channels
        parts = channels.parts() if of_z else (None, None)
        leak_sums = None if dleak is None else self.leak_sums.array
        sizes = (channels.outer, channels.slices, channels.across)
        blocks = channels.slices * channels.blocks
        launch.blocks("chain_sums", blocks, dy, *parts, leak_sums, *sizes, *chain, run=channels.run)
        if of_z:
            channels.join()
        if dleak is not None:
            terms = self.leak_sums.array.size // self.leaks
            launch.blocks("leak_gradient", self.leaks, leak_sums, dleak, self.leaks, terms)

    def backward(
        self, chain: tuple[Any, ...], dy: Array, dx: Array, d_other: Array, moments: Array = None
    ) -> None:
        self.kernel.launch.each("chain_backward", dy.size, dy, moments, dx, d_other, *chain)


class ActivationKernel(GpuKernel[Activation | PReLU | FusedSum]):
    """Its input is the sum of its bottoms, of which an activation alone has one."""

    def declare(self) -> None:
        layer, step = self.layer, self.step
        activation = layer.activation if isinstance(layer, FusedSum) else layer
        self.formula = formula_of(activation)
        self.functions = self.formula.functions
        self.chain = Chain(self, activation) if isinstance(activation, PReLU) else None
        if len(layer.bottoms) > 2:
            self.partial_sum = self.scratch(math.prod(layer.tops[0]))
        if len(layer.bottoms) > 2 or (step.wanted.data and step.wanted.weights):
            self.traits = ("several_passes",)
        # In place, a Power may have nothing to do.
        self.changes_values = step.forward_work().values > 0
        self.changes_gradient = step.runs_backward and step.backward_work().values > 0

    def _two_terms(self, t: Tensors) -> tuple[Array, Array]:
        """The kernels add two, so any others are added beforehand."""
        if len(t.bottoms) <= 2:
            return t.x, nth(t.bottoms, 1)
        weighted_sum(self.launch, self.partial_sum.array, t.bottoms[:-1])
        return self.partial_sum.array, t.bottoms[-1]

    def forward(self, t: Tensors) -> None:
        x, other = self._two_terms(t)
        if self.chain:
            self.chain.forward(self.chain.arguments(x, other, leak=t.w), t.y)
        elif self.changes_values:
            self.launch.each("activate", t.y.size, x, other, t.y, *self.formula.arguments())

    def backward(self, t: Tensors) -> None:
        if self.layer.reads_bottoms:
            signal = self._two_terms(t)
        else:
            signal = (t.y if self.layer.reads_tops else None, None)
        wanted = [diff for diff in t.bottom_diffs if diff is not None]
        dx, d_other = nth(wanted, 0), nth(wanted, 1)
        if self.chain:
            chain = self.chain.arguments(*signal, leak=t.w)
            if t.dw is not None:  # first, because dx may be dy
                self.chain.sum_in_slices(chain, t.dy, t.dw, of_z=False)
            if wanted:
                self.chain.backward(chain, t.dy, dx, d_other)
        elif self.changes_gradient:
            arrays = (*signal, t.dy, dx, d_other)
            self.launch.each("activate_backward", dx.size, *arrays, *self.formula.arguments())
        for copy in wanted[2:]:
            weighted_sum(self.launch, copy, [dx])
