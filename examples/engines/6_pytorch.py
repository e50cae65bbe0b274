"""Rung 6: a vendor's library. PyTorch, on the CPU, usually hands a convolution to oneDNN.

It saves im2col's copy: compiled loops read each window where it lies.
It pays for moving the arrays into a layout of its own and back, in every call.
"""

import torch

import layertime


def settings(conv):
    return conv.stride, conv.pad, conv.dilation, conv.groups


def forward(x, w, conv):
    x, w = torch.from_numpy(x), torch.from_numpy(w)  # which copies nothing
    return torch.nn.functional.conv2d(x, w, None, *settings(conv)).numpy()


def backward(x, w, dy, conv):
    x, w, dy = map(torch.from_numpy, (x, w, dy))
    dx = torch.nn.grad.conv2d_input(x.shape, w, dy, *settings(conv))
    dw = torch.nn.grad.conv2d_weight(x, w.shape, dy, *settings(conv))
    return dx.numpy(), dw.numpy()


layertime.register_engine("pytorch", forward, backward)
