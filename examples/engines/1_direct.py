"""Rung 1: the definition. Each output is one window of the input times one filter.

It saves memory: nothing is copied but the padding.
It pays for a turn of a Python loop for every output, which costs far more than the arithmetic.
Try it on a small layer:
    layertime explain -plugin 1_direct.py -input 1,8,16,16 -kernel 3 -filters 8
"""

import numpy as np

import layertime


def forward(x, w, conv):
    filters, channels, kernel_rows, kernel_columns = w.shape
    (down, across), (gap_down, gap_across) = conv.stride, conv.dilation
    top, left = conv.pad
    x = np.pad(x, [(0, 0), (0, 0), (top, top), (left, left)])
    y = np.empty_like(x, shape=conv.output_shape)
    for image, f, row, column in np.ndindex(conv.output_shape):
        first = f // (filters // conv.groups) * channels  # a filter sees only its group's channels
        rest = x[
            image, first : first + channels, row * down :: gap_down, column * across :: gap_across
        ]
        y[image, f, row, column] = (rest[:, :kernel_rows, :kernel_columns] * w[f]).sum()
    return y


layertime.register_engine("direct", forward)
