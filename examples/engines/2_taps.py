"""Rung 2: one matrix product for each tap of the kernel.

A tap is one position in the kernel. It meets a shifted view of the input, and mixes its channels.
It saves rung 1's loop over the outputs: BLAS does that.
It pays by adding to the whole output once for each tap, in products only as deep as the channels.
"""

import numpy as np

import layertime


def forward(x, w, conv):
    images, filters, rows, columns = conv.output_shape
    (down, across), (gap_down, gap_across) = conv.stride, conv.dilation
    top, left = conv.pad
    x = np.pad(x, [(0, 0), (0, 0), (top, top), (left, left)])
    y = np.zeros_like(x, shape=(images, conv.groups, filters // conv.groups, rows * columns))
    for i, j in np.ndindex(conv.kernel):
        with layertime.stage("shift"):
            shifted = x[:, :, i * gap_down :: down, j * gap_across :: across][:, :, :rows, :columns]
            pixels = shifted.reshape(images, conv.groups, -1, rows * columns)
            tap = w[:, :, i, j].reshape(conv.groups, filters // conv.groups, -1).copy()
        with layertime.stage("gemm"):
            y += tap @ pixels  # (filters × channels) · (channels × pixels)
    return y.reshape(conv.output_shape)


layertime.register_engine("taps", forward)
