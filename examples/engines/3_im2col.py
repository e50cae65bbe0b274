"""Rung 3: im2col. Copy every window into a column, and one matrix product does all the rest.

It saves rung 2's many passes over the output, and gives BLAS the deep product that it likes best.
It pays for the copy, which holds each input once for every tap that meets it.
"""

import numpy as np

import layertime


def forward(x, w, conv):
    images, filters, rows, columns = conv.output_shape
    (down, across), (gap_down, gap_across) = conv.stride, conv.dilation
    top, left = conv.pad
    with layertime.stage("im2col"):
        x = np.pad(x, [(0, 0), (0, 0), (top, top), (left, left)])
        windows = np.empty_like(x, shape=(*x.shape[:2], *conv.kernel, rows, columns))
        for i, j in np.ndindex(conv.kernel):
            shifted = x[:, :, i * gap_down :: down, j * gap_across :: across]
            windows[:, :, i, j] = shifted[:, :, :rows, :columns]
    with layertime.stage("gemm"):
        matrix = windows.reshape(images, conv.groups, -1, rows * columns)
        weights = w.reshape(conv.groups, filters // conv.groups, -1)
        y = weights @ matrix  # (filters × window) · (window × pixels)
    return y.reshape(conv.output_shape)


def flops(conv):
    window = conv.input_shape[1] // conv.groups * conv.kernel[0] * conv.kernel[1]
    return 2 * window * np.prod(conv.output_shape)


layertime.register_engine("simple_im2col", forward, flops=flops)
