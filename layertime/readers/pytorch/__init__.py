"""Reads a PyTorch module as it is: `torch.export` captures it for the ONNX reader."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

from layertime.errors import RunError
from layertime.readers.loading import require_onnx

if TYPE_CHECKING:
    from layertime.readers.pytorch.reader import ModuleReader


def open_module(module: object, example: object) -> ModuleReader:
    """PyTorch takes seconds to import, so nothing imports it before this is called."""
    require_onnx("Reading a PyTorch module")
    if missing := [name for name in ("torch", "onnxscript") if not importlib.util.find_spec(name)]:
        cause = f"Reading a PyTorch module needs {' and '.join(missing)}."
        raise RunError(cause, remedy=f"Run pip install {' '.join(missing)}.")
    from layertime.readers.pytorch.reader import ModuleReader

    return ModuleReader(module, example)
