"""A module and its example as a `Source`, which captures it anew for each mode and shape."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import torch

from layertime.errors import InputError, Kind, Place
from layertime.layers.base import Array, Shape
from layertime.options.records import UNBATCHED, NetOptions
from layertime.readers.onnx.captured import as_parameter
from layertime.readers.onnx.model import Declared
from layertime.readers.onnx.reader import OnnxReader
from layertime.readers.pytorch.capture import PREFIX, Capture, capture
from layertime.readers.pytorch.example import Example
from layertime.readers.pytorch.snapshot import Snapshot
from layertime.readers.pytorch.tracing import ModuleTracer
from layertime.spec.batching import Batching, images_first, with_length
from layertime.spec.build import build_message, input_layer
from layertime.spec.netspec import NetSpec, Origin
from layertime.support import arguments

_QUANTISED_CODE = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized", "torchao")


class ModuleReader:
    """It stands for the module as that is now, whatever becomes of it later.

    Its own `phase` is TRAIN if any part trains, and in that one every part keeps its mode. The
    other phase is `train()` or `eval()` of the whole.
    """

    def __init__(self, module: object, example: object) -> None:
        if not isinstance(module, torch.nn.Module):
            raise arguments.wrong_type("module", "a torch.nn.Module", module)
        self.name = type(module).__name__
        self.example = Example(module, example)
        self._quantised = _check_readable(module, Place(self.name))
        self.is_for_inference = not module.training
        self.phase = "TRAIN" if any(part.training for part in module.modules()) else "TEST"
        self.snapshot = Snapshot(module)
        self._graphs: dict[tuple[str, tuple[Shape, ...]], _CapturedReader] = {}
        self._weights: dict[str, dict[str, Array]] = {}  # by phase, for all of its graphs

    def spec_for(self, options: NetOptions) -> NetSpec:
        shapes = {
            name: tuple(options.shape.get(name, own)) for name, own in self.example.shapes.items()
        }
        try:
            return self._at_any_batch(shapes, options)
        except InputError as error:
            if not options.only_describes or error.problems[0].kind is Kind.NO_SUCH_INPUT:
                raise
            return self._inputs_alone(shapes, options, error)

    def _inputs_alone(
        self, shapes: Mapping[str, Shape], options: NetOptions, why: InputError
    ) -> NetSpec:
        """PyTorch can run what cannot be captured, or followed by layertime."""
        first, axis = images_first(shapes, options)[0], options.batch_axis
        batching = Batching(1 if axis == UNBATCHED else None)
        if isinstance(axis, int) and axis < len(shapes[first]):
            size = shapes[first][axis]
            axes = {
                name: axis for name, shape in shapes.items() if shape[axis : axis + 1] == (size,)
            }
            batching = Batching(options.batch or size, axes)
            shapes = _at_batch(shapes, axes, options.batch or size)
        elif options.batch:
            raise why
        layers = [{"name": "input", **input_layer(shapes)}]
        fields = build_message("net", {"name": self.name, "layer": layers}, Place(self.name))
        note = replace(
            why.problems[0], kind=Kind.NOTE, remedy="So its rows have no shapes or FLOPs."
        )
        precision = "int8" if self._quantised else self.example.precision
        origin = Origin(is_module=True, stored_precision=precision)
        return NetSpec(self.name, fields, (), (note,), (), self, batching, origin)

    def _at_any_batch(self, shapes: Mapping[str, Shape], options: NetOptions) -> NetSpec:
        if self._quantised:
            raise self._quantised
        if options.batch is None:
            return self._read(shapes, options)
        # A capture is slow, so the usual axis is tried without first looking for the batch.
        first, any_batch = (
            shapes[images_first(shapes, options)[0]][:1],
            replace(options, batch=None),
        )
        usual = {name: 0 for name, shape in shapes.items() if shape and shape[:1] == first}
        with contextlib.suppress(InputError):
            spec = self._read(_at_batch(shapes, usual, options.batch), any_batch)
            if spec.batching == Batching(options.batch, usual):
                return spec
        found = self._read(shapes, any_batch).batching
        if found and found.axes:
            shapes = _at_batch(shapes, found.axes, options.batch)
            options = replace(any_batch, batch_axis=found.axis)
        return self._read(shapes, options)  # which refuses a batch that has no axis to change

    def _read(self, shapes: Mapping[str, Shape], options: NetOptions) -> NetSpec:
        key = options.phase, tuple(shapes.values())
        if key not in self._graphs:
            with self.snapshot.borrowed() as module:
                if options.phase != self.phase:
                    module.train(options.phase == "TRAIN")
                found = capture(module, self.example, shapes)
            weights = self._weights.setdefault(options.phase, {})
            self._graphs[key] = _CapturedReader(found, self.name, self.example, weights)
        graph = self._graphs[key]
        if graph.backward_refusal and options.backward != "none" and not options.only_describes:
            raise graph.backward_refusal
        others = {name: shape for name, shape in options.shape.items() if name not in shapes}
        return replace(graph.spec_for(replace(options, shape=others)), source=self)


def _at_batch(shapes: Mapping[str, Shape], axes: Mapping[str, int], batch: int) -> dict[str, Shape]:
    return {**shapes, **{name: with_length(shapes[name], axes[name], batch) for name in axes}}


def _check_readable(module: torch.nn.Module, place: Place) -> InputError | None:
    """Returns the refusal of a quantised one, which PyTorch itself can time."""
    for path, part in module.named_modules():
        tensors = [*part.parameters(recurse=False), *part.buffers(recurse=False)]
        subject = f"its part {path}" if path else "it"
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            cause, remedy = "is lazy, and has no weights yet", "Run it once first."
        elif any(tensor.is_meta for tensor in tensors):
            cause, remedy = "is on the meta device", "Give it weights first."
        elif _is_quantised(part, tensors):
            cause = "is quantised, and layertime would time it as if it were not"
            remedy = "Give the float module, or the quantised model's ONNX file."
            return InputError(f"{subject} {cause}.", place, remedy=remedy)
        elif isinstance(part, torch.jit.ScriptModule):
            cause = "is TorchScript, which torch.export cannot capture"
            remedy = "Give the module that it was made from, or its ONNX file."
        else:
            continue
        raise InputError(f"{subject} {cause}.", place, remedy=remedy)
    return None


def _is_quantised(part: torch.nn.Module, tensors: list[torch.Tensor]) -> bool:
    """By PyTorch's tools, or by hand with weights of one byte. A mask may be uint8 too."""
    kinds = [*type(part).__mro__, *map(type, tensors)]
    return any(kind.__module__.startswith(_QUANTISED_CODE) for kind in kinds) or any(
        tensor.element_size() == 1 and tensor.dtype != torch.bool and tensor.ndim > 1
        for tensor in tensors
        if tensor.dtype != torch.uint8 or tensor.max() > 1
    )


class _CapturedReader(OnnxReader):
    tracer = ModuleTracer

    def __init__(
        self, found: Capture, name: str, example: Example, weights: dict[str, Array]
    ) -> None:
        super().__init__(found.graph, name)
        self.backward_refusal = found.backward_refusal
        self.origin = replace(
            self.origin,
            is_for_inference=False,
            is_module=True,
            inputs_with_gradient=example.with_gradient,
        )
        stored = self.model.graph.stored
        while self._unstored:  # an input that serves as filters is an input all the same
            value = stored.pop(self._unstored.pop(0))
            self.model.inputs[value.name] = Declared(value.element, value.shape)
        self.model.inputs = {name: self.model.inputs[name] for name in example.shapes}
        for key, value in stored.items():
            value.name, value.from_weights = PREFIX.sub("", key), False
            if key in found.parameters:
                value.data = weights.setdefault(key, value.data)
                stored[key] = as_parameter(value, *found.parameters[key])
