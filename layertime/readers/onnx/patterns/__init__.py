"""Puts back together the layers that exporters take apart."""

from __future__ import annotations

from layertime.readers.onnx.drafts import Sketch, Web
from layertime.readers.onnx.patterns import activations, moves, norms


def restore_layers(sketch: Sketch) -> None:
    Web(sketch).rewrite([moves.drop_identity])
    Web(sketch).rewrite([*activations.RULES, *norms.RULES, *moves.RULES])
