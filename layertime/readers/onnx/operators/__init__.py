"""For each operator that layertime runs, a function that turns a node into draft layers."""

from __future__ import annotations

from collections.abc import Callable

from layertime.readers.onnx.drafts import Node
from layertime.readers.onnx.operators import direct, elementwise, normalizing, products, shaping

TRANSLATIONS: dict[str, Callable[[Node], object]] = {
    **direct.TRANSLATIONS,
    **elementwise.TRANSLATIONS,
    **normalizing.TRANSLATIONS,
    **products.TRANSLATIONS,
    **shaping.TRANSLATIONS,
}
