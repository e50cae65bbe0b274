"""Rung 5: the Fourier transform, in which a convolution is a product, frequency by frequency.

It saves the loop over the taps altogether: an 11×11 kernel costs what a 3×3 one does.
It pays for complex numbers, for filters padded to the size of the map, and at a stride for all the
outputs that it then throws away.
"""

import numpy as np

import layertime


def forward(x, w, conv):
    images, filters, rows, columns = conv.output_shape
    (down, across), (top, left) = conv.stride, conv.pad
    with layertime.stage("input_transform"):
        x = np.pad(x, [(0, 0), (0, 0), (top, top), (left, left)])
        size = x.shape[2:]
        v = np.einsum("nchw->hwcn", np.fft.rfft2(x))
        v = v.reshape(*v.shape[:2], conv.groups, -1, images).copy()
    with layertime.stage("weight_transform"):
        u = np.einsum("fchw->hwfc", np.fft.rfft2(w, size).conj())  # conj: a CNN does not flip w
        u = u.reshape(*u.shape[:2], conv.groups, filters // conv.groups, -1).copy()
    with layertime.stage("gemm"):
        m = u @ v  # for each frequency: (filters × channels) · (channels × images)
    with layertime.stage("output_transform"):
        m = np.einsum("hwfn->nfhw", m.reshape(*m.shape[:2], filters, images))
        y = np.fft.irfft2(m, size)
    return y[:, :, ::down, ::across][:, :, :rows, :columns]  # the rest has wrapped around


layertime.register_engine("fft", forward, supports=lambda conv: conv.dilation == (1, 1))
