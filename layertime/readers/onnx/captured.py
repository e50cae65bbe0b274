"""What a graph from PyTorch may tell beyond ONNX: its parameters, and where each node came from."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from onnx import NodeProto

from layertime.readers.onnx.drafts import Value

LAYER_FIELDS = "layer"  # among a draft's settings: those of the layer itself, not of its block
SCOPES = "pkg.torch.onnx.name_scopes"


@dataclass(eq=False)
class Parameter(Value):
    """It keeps its name in every shape, so that all of its uses share it."""

    learns: bool = True

    # What it holds for now must decide nothing: a bias of 0 is still a bias.
    @property
    def number(self) -> None:
        return None

    def holds_only(self, number: float) -> bool:
        return False


def as_parameter(value: Value, name: str, learns: bool) -> Parameter:
    return replace(Parameter(**vars(value)), name=name, from_weights=True, learns=learns)


def scopes_of(node: NodeProto) -> list[str] | None:
    """The modules that it ran in, the outermost first, if PyTorch's newer exporter made it."""
    listed = _noted(node, SCOPES)
    return listed[:-1] if listed else None


def aten_op(node: NodeProto) -> str:
    """The PyTorch operator that it is a part of, such as `detach`."""
    classes = _noted(node, "pkg.torch.onnx.class_hierarchy")
    return classes[-1].removeprefix("aten.").partition(".")[0] if classes else ""


def _noted(node: NodeProto, key: str) -> list[str]:
    text = next((entry.value for entry in node.metadata_props if entry.key == key), "")
    return re.findall("'([^']*)'", text)
