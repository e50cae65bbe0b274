"""What each layer type means. Importing a family's module registers its types."""

from layertime.layers import (
    activation,
    arithmetic,
    batch_norm,
    convolution,
    dense,
    detection,
    inputs,
    loss,
    metrics,
    normalization,
    pooling,
    recurrent,
    resampling,
    routing,
    shaping,
)

__all__ = [
    "activation",
    "arithmetic",
    "batch_norm",
    "convolution",
    "dense",
    "detection",
    "inputs",
    "loss",
    "metrics",
    "normalization",
    "pooling",
    "recurrent",
    "resampling",
    "routing",
    "shaping",
]
