"""A module for ONNX Runtime: through PyTorch's own exporter, as its user would deploy it."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from layertime.layers.base import Array, Shape
from layertime.readers.onnx.reader import OnnxReader
from layertime.readers.pytorch.capture import refusal, silenced
from layertime.readers.pytorch.reader import ModuleReader


def exported(
    reader: ModuleReader, shapes: Mapping[str, Shape]
) -> tuple[OnnxReader, dict[str, Array]]:
    """Also its inputs' values."""
    tensors = [tensor.cpu() for tensor in reader.example.values(shapes)]
    positional, keywords = reader.example.arguments(tensors)
    try:
        with reader.snapshot.borrowed() as module, silenced():
            program = torch.onnx.export(
                module.eval().cpu(), positional, kwargs=keywords, dynamo=True
            )
            assert program
            model = program.model_proto
    except Exception as error:
        raise refusal(error, reader.name) from error
    # NumPy has no bf16. Each input gets its declared type later.
    values = [(x.float() if x.dtype == torch.bfloat16 else x).numpy() for x in tensors]
    # It names the inputs after forward's parameters, and lists them in the order given.
    inputs = dict(zip((each.name for each in model.graph.input), values, strict=True))
    return OnnxReader(model.SerializeToString(), reader.name), inputs
