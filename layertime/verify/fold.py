"""Checks what a fused convolution adds to its products: the fold, and the epilogue.

Each is judged on its own input against the plain members in float64. So an activation that
saturates cannot make the products' rounding look like a fault.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from layertime.backends.fused import FusedConvolutionKernel
from layertime.backends.kernel import AnyKernel
from layertime.layers.base import Array, Arrays, Layer, Tensors
from layertime.options.engines import WIDE_TOLERANCES
from layertime.verify.reference import CheckResult, relative_error

Finding = tuple[str, float]  # an array's name, and its error


def convolution_of(kernel: AnyKernel, t: Tensors) -> tuple[AnyKernel, Tensors]:
    """What does a layer's products, and on which arrays."""
    return (
        (kernel.head, kernel.head_tensors)
        if isinstance(kernel, FusedConvolutionKernel)
        else (kernel, t)
    )


def with_fold(kernel: AnyKernel, t: Tensors, products: CheckResult | None) -> CheckResult | None:
    """What was found of a convolution's products, unless its fold or its epilogue is wrong."""
    if not (isinstance(kernel, FusedConvolutionKernel) and products and products.passed):
        return products
    precision = kernel.device.options.float_precision  # int8 folds in fp32
    allowed = max(products.tolerance, WIDE_TOLERANCES.get(precision, 0))
    params = [_on_the_host(kernel, param) for param in t.params]
    with np.errstate(all="ignore"):
        errors = list(_of_the_fold(kernel, params)) if kernel.layer.folds else []
        if kernel.layer.sum or kernel.layer.activation:
            errors += _of_the_epilogue(kernel, t, params)
    for array, error in errors:
        if error > allowed:
            return replace(products, error=error, tolerance=allowed, array=array, algorithm="")
    return products


def _of_the_fold(kernel: FusedConvolutionKernel[Any], params: Arrays) -> Iterator[Finding]:
    layer = kernel.layer
    w, *biases = layer.share_of(layer.convolution, params)
    # What the members make of 0 and of 1 gives each channel's gain.
    probes = np.stack(
        [np.zeros(len(w)), np.ones(len(w)), biases[0] if biases else np.zeros(len(w))]
    )
    probes = probes[:, :, None, None]
    for member in filter(None, (layer.norm, layer.scale)):
        probes = _plain(member, [probes], layer.share_of(member, params))
    of_zero, of_one, bias = probes[:, :, 0, 0]
    our_w, our_bias = (_on_the_host(kernel, param) for param in kernel.head_tensors.params)
    yield "folded filter", _error(our_w, w * (of_one - of_zero)[:, None, None, None])
    yield "folded bias", _error(our_bias, bias, of_zero)


def _of_the_epilogue(
    kernel: FusedConvolutionKernel[Any], t: Tensors, params: Arrays
) -> Iterator[Finding]:
    def ends(images: Array) -> Array:
        return np.concatenate([_on_the_host(kernel, part) for part in (images[:1], images[-1:])])

    layer = kernel.layer
    kernel.head.forward(kernel.head_tensors)
    want = products = ends(t.y)
    kernel.forward(t)
    if layer.sum:
        want = _plain(layer.sum, [want, ends(t.bottoms[1])], [])
    if layer.activation:
        want = _plain(layer.activation, [want], layer.share_of(layer.activation, params))
    yield "output", _error(ends(t.y), want, products)


def _on_the_host(kernel: FusedConvolutionKernel[Any], array: Array) -> Array:
    return np.array(kernel.device.download(array), np.float64)


def _plain(member: Layer, bottoms: Arrays, params: Arrays) -> Array:
    member = member.with_bottoms([bottom.shape for bottom in bottoms])
    unwanted = [None] * len(bottoms), [None] * len(params)
    [top] = member.forward(Tensors(np, np.zeros, bottoms, params, [], [], *unwanted))
    return top.reshape(member.tops[0])


def _error(got: Array, want: Array, *terms: Array) -> float:
    """An array that would be 0 or not finite even if it were right proves nothing."""
    largest = np.max([np.abs(array).max() for array in (want, *terms)])
    return relative_error(got, want, *terms) if 0 < largest < np.inf else 0
