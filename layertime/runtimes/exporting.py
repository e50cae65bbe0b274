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
            raw = program.model_proto.SerializeToString()
    except Exception as error:
        raise refusal(error, reader.name) from error
    file = OnnxReader(raw, reader.name)
    # It names the inputs after forward's parameters, and lists them in the order given.
    return file, dict(zip(file.model.inputs, (x.numpy() for x in tensors), strict=True))
