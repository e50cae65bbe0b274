"""Rung 4: Winograd's F(2×2, 3×3), from Lavin and Gray (2015):  y = Aᵀ [(G w Gᵀ) ⊙ (Bᵀ x B)] A.

It saves multiplications: a 4×4 tile gives 2×2 outputs with 16 of them, where rung 3 needs 36.
It pays for transforming every tile on the way in and out, and takes only 3×3 kernels at stride 1.
"""

import numpy as np

import layertime

BT = [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]
G = [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]
AT = [[1, 1, 1, 0], [0, 1, -1, -1]]


def both_ways(matrix, tiles):
    """matrix · tile · matrixᵀ, for tiles whose rows and columns are the first two axes."""
    matrix = np.asarray(matrix, tiles.dtype, like=tiles)
    return np.einsum("ai,ij...,bj->ab...", matrix, tiles, matrix, optimize=True)


def forward(x, w, conv):
    images, _, rows, columns = conv.output_shape
    down, across, (top, left) = (rows + 1) // 2, (columns + 1) // 2, conv.pad  # tiles each way
    with layertime.stage("input_transform"):
        x = np.pad(x, [(0, 0), (0, 0), (top, top + rows % 2), (left, left + columns % 2)])
        tiles = np.stack([x[:, :, i::2, j::2][:, :, :down, :across] for i, j in np.ndindex(4, 4)])
        v = both_ways(BT, tiles.reshape(4, 4, images, conv.groups, -1, down * across))
    with layertime.stage("weight_transform"):
        u = both_ways(G, np.einsum("fcij->ijfc", w)).reshape(4, 4, 1, conv.groups, -1, w.shape[1])
    with layertime.stage("gemm"):
        # For each of the 16 places: (filters × channels) · (channels × tiles).
        m = u.copy() @ v.copy()
    with layertime.stage("output_transform"):
        y = both_ways(AT, m).reshape(2, 2, images, -1, down, across)
        y = np.einsum("ijnfhw->nfhiwj", y).reshape(images, -1, 2 * down, 2 * across)
    return y[:, :, :rows, :columns]


def supports(conv):
    return conv.kernel == (3, 3) and conv.stride == conv.dilation == (1, 1)


layertime.register_engine("simple_winograd", forward, supports=supports)
