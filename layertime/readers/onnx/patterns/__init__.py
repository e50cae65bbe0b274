"""Puts back together the layers that exporters take apart."""

from __future__ import annotations

from layertime.readers.onnx.drafts import DraftIndex, DraftNet
from layertime.readers.onnx.patterns import activations, moves, norms


def restore_layers(net: DraftNet) -> None:
    DraftIndex(net).rewrite([moves.drop_identity])
    DraftIndex(net).rewrite([*activations.RULES, *norms.RULES, *moves.RULES])
