"""What each layer type means. Importing a family's module registers its types."""

from layertime.layers import (
    activation,
    arithmetic,
    batch_norm,
    broadcasting,
    convolution,
    dense,
    detection,
    gates,
    inputs,
    loss,
    normalization,
    pooling,
    recurrent,
    regression,
    resize,
    routing,
    selecting,
    shaping,
    sliding,
)
