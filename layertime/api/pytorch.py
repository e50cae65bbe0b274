"""`layertime.from_torch`"""

from __future__ import annotations

from typing import Any

from layertime.api.net import Net
from layertime.options.keywords import takes_keywords
from layertime.readers.pytorch import open_module


@takes_keywords
def from_torch(
    module: Any, example_input: Any, phase: int | str | None = None, **keywords: Any
) -> Net:
    """`example_input` is a tensor, or `forward`'s arguments in a tuple or a dict.

    The net computes what the module does in its present mode, unless `phase` is the other one.
    It has a copy of the weights, and the module is left as it was. The keywords are `Net`'s.
    """
    reader = open_module(module, example_input)
    return Net(reader, reader.phase if phase is None else phase, **keywords)
