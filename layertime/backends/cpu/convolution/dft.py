"""Convolution by the discrete Fourier transform, in real GEMMs.

Read its short form first: examples/engines/5_fft.py.

Cyclic convolution is a product of spectra. A tile of n inputs gives n − r + 1 outputs that do
not wrap around; if one tile holds the whole axis, wrapping into zeros supplies the padding.

Two savings bring the cost to 1.5 real multiplications for each point of the tile. The data is
real, so half of the frequencies down the rows mirror the others. And a complex product needs
only three real ones:  (a + ib)(c + id) = (1 + i)·(a + b)c + i·a(d − c) − b(c + d).
At these sizes a DFT as a matrix product is faster than an FFT.

This file only makes the matrices. `transformed.py` applies them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from layertime.backends.cpu.convolution.tiling import Axis, Transform
from layertime.backends.cpu.convolution.transformed import TransformedConvolution
from layertime.backends.kernel import Stages
from layertime.backends.stages import merged
from layertime.graph.plan import Step
from layertime.layers.base import Array
from layertime.layers.convolution import Convolution
from layertime.support.units import ceil_div

LONGEST = 36
LEAST_TAPS = 36  # with fewer, `depthwise.py` is faster


def _waves(axis: Axis) -> tuple[Array, Array, Array]:
    """Frequency × position: for the inputs, the taps and the outputs."""
    turn = 2j * np.pi * np.arange(axis.length)[:, None] / axis.length
    taps = np.exp(turn * (np.arange(axis.taps) - axis.wrapped_pad)) / axis.length
    return np.exp(-turn * np.arange(axis.inputs)), taps, np.exp(turn * np.arange(axis.outputs))


def _three_products(x: Array, w: Array, y: Array) -> list[Array]:
    """Rows of B, G and Aᵀ that compute Re(y · w · x) for complex rows x, w and y."""
    return [
        np.vstack([x.real + x.imag, x.real, x.imag]),
        np.vstack([w.real, w.imag - w.real, w.real + w.imag]),
        np.vstack([((1 + 1j) * y).real, (1j * y).real, -y.real]),
    ]


def _real_row(x: Array, w: Array, y: Array) -> list[Array]:
    """A row of the spectrum that is itself real, so that its own frequencies mirror too."""
    count = len(x)
    real = [0] if count % 2 else [0, count // 2]
    mirrored = slice(1, (count + 1) // 2)
    products = _three_products(x[mirrored], w[mirrored], 2 * y[mirrored])
    return [np.vstack([m[real].real, rest]) for m, rest in zip((x, w, y), products, strict=True)]


class Dft:
    parts = 2

    def axes(
        self, taps: int, size: int, pad: int | None, outputs: int, down: bool
    ) -> Iterable[Axis]:
        def fitted(length: int) -> int:
            return length + length % 2 if down else length  # the two real rows pair up

        if pad is not None:
            # Both ends wrap into the same zeros, so there must be enough for the longer pad.
            pad_after = outputs + taps - 1 - size - pad
            if (whole := size + max(pad, pad_after)) <= LONGEST:
                yield Axis(taps, fitted(whole), size, outputs, 1, pad)
        longest = max(LONGEST, 2 * taps) if taps <= LONGEST else 0
        counts = {ceil_div(outputs, m) for m in range(1, longest - taps + 2)}
        for tiles in sorted(counts):
            m = ceil_div(outputs, tiles)
            yield Axis(taps, fitted(m + taps - 1), m + taps - 1, m, tiles)

    def is_accurate(self, rows: Axis, columns: Axis) -> bool:
        return True  # the transform is orthogonal, so it magnifies no rounding error

    def plane_grid(self, rows: Axis, columns: Axis) -> tuple[int, int]:
        return rows.length // 2, 3 * columns.length

    def matrices(self, rows: Axis, columns: Axis) -> tuple[Transform, Array, Transform]:
        (x_down, w_down, y_down), (x, w, y) = _waves(rows), _waves(columns)
        half, planes = self.plane_grid(rows, columns)

        def kernel(frequency: int) -> Array:
            return np.kron(w_down[frequency][None], w)

        # Going down leaves two real rows for each plane row: the real and imaginary parts of a
        # frequency, or for plane row 0 the two frequencies that are real, 0 and n / 2.
        b_down, a_down = [x_down[0].real, x_down[half].real], [y_down[0].real, y_down[half].real]
        first = _real_row(np.hstack([x, 0 * x]), kernel(0), np.hstack([y, 0 * y]))
        second = _real_row(np.hstack([0 * x, x]), kernel(half), np.hstack([0 * y, y]))
        spare = ((0, planes - 2 * len(first[0])), (0, 0))
        across = [[np.pad(np.vstack(pair), spare) for pair in zip(first, second, strict=True)]]
        for f in range(1, half):
            b_down += [x_down[f].real, x_down[f].imag]
            a_down += [2 * y_down[f].real, -2 * y_down[f].imag]  # twice, for the mirror image
            across.append(
                _three_products(np.hstack([x, 1j * x]), kernel(f), np.hstack([y, -1j * y]))
            )
        b, g, a = (np.stack(matrices) for matrices in zip(*across, strict=True))
        g = g.reshape(half * planes, -1)
        return Transform(np.stack(b_down), b), g, Transform(np.stack(a_down), a)

    def describe(self, rows: Axis, columns: Axis) -> str:
        return f"{rows.length}×{columns.length} DFT"


class DftConvolution(TransformedConvolution):
    method = Dft()


class DepthwiseDft(DftConvolution):
    """The DFT for depthwise convolutions with large kernels.

    With one channel for each filter, the product on a plane is no GEMM but value by value. So
    nearly all the time goes into the transforms, which cost the same whatever the kernel's size.
    """

    is_depthwise = True
    traits = ()

    @classmethod
    def supports(cls, step: Step) -> bool:
        assert isinstance(step.layer, Convolution)
        window = step.layer.conv.window  # a stride's subgrids would need a sum
        return window.taps >= LEAST_TAPS and window.stride == (1, 1) and super().supports(step)

    def times_weights(self, v: Array, u: Array, m: Array) -> None:
        np.multiply(v, u, out=m)

    def times_weights_transposed(self, dm: Array, u: Array, dv: Array) -> None:
        np.multiply(dm, u, out=dv)

    def summed_over_tiles(self, v: Array, dm: Array, du: Array) -> None:
        np.einsum("ptc,ptc->pc", v, dm, out=du[:, 0])  # plane, tile, channel

    def stage_name(self, name: str) -> str:
        return "direct" if name.endswith("gemm") else name

    def stages(self, *names: str) -> Stages:
        declared = super().stages(*names).items()
        return merged(*({self.stage_name(name): replace(w, gemms=())} for name, w in declared))
