"""Decides which of a graph's inputs are data, and what shapes they have."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from onnx import NodeProto, TensorProto

from layertime.errors import InputError, Kind, Problem, all_at_once, did_you_mean
from layertime.layers.base import Shape
from layertime.options.records import NetOptions
from layertime.readers.onnx.drafts import FLOAT_TYPES, Value
from layertime.readers.onnx.model import Declared, Model
from layertime.spec.build import Fields, input_layer
from layertime.support.units import listing, shape_text

_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization", "LayerNormalization")
_BATCH_NAME = re.compile(r"n|b|bs|.*batch.*", re.IGNORECASE)


def adopt_weight_inputs(model: Model) -> list[str]:
    """An export without its parameters lists them as inputs, after the real ones.

    They become stored tensors without values. Returns their names.
    """
    nodes = [node for node in model.graph.nodes if node.op_type in _WITH_WEIGHTS]
    if any(_has_stored_matrix(node, model) for node in model.graph.nodes):
        nodes = [node for node in nodes if "Norm" in node.op_type]  # products take data too
    weights = {name for node in nodes for name in node.input[1:]}
    has_stored = any(value.from_weights for value in model.graph.stored.values())
    adopted: list[str] = []
    for name, (element, dims) in list(model.inputs.items())[1:]:
        shape = tuple(size for size in dims or () if isinstance(size, int) and size)
        follows_weights = adopted and not has_stored and element in FLOAT_TYPES
        if shape == dims and (name in weights or follows_weights):
            model.graph.stored[name] = Value(name, shape, element, True, from_weights=True)
            del model.inputs[name]
            adopted.append(name)
    return adopted


def _has_stored_matrix(node: NodeProto, model: Model) -> bool:
    is_product = node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
    return is_product and any(name in model.graph.stored for name in node.input[1:2])


def is_dynamic(declared: Declared, axis: int) -> bool:
    return not any(map(_is_fixed, (declared.dims or ())[axis : axis + 1]))


def named_batch_axis(declared: Declared) -> int | None:
    """A single letter counts only on the first two axes: further on, N is often a length."""
    for axis, size in enumerate(declared.dims or ()):
        if isinstance(size, str) and _BATCH_NAME.fullmatch(size) and (axis < 2 or size[2:]):
            return axis
    return None


def presumed_batch_axis(model: Model, options: NetOptions) -> int:
    """Before the graph has been traced: the stated one, a named or lone dynamic one, or else 0."""
    first = next(iter(model.inputs.values()))
    axes = range(len(first.dims or ()))
    if isinstance(options.batch_axis, int) and options.batch_axis in axes:
        return options.batch_axis
    dynamic = [axis for axis in axes if is_dynamic(first, axis)]
    return named_batch_axis(first) or (dynamic[0] if len(dynamic) == 1 else 0)


def _is_fixed(size: int | str) -> bool:
    return isinstance(size, int) and size > 0


def input_shapes(model: Model, given: Mapping[str, Sequence[int]], axis: int) -> dict[str, Shape]:
    """What the file and -shape say. A dynamic batch, on `axis`, is another input's, or else 1."""
    _check_given(model, given)
    named: dict[int | str, int] = {}
    for name, declared in model.inputs.items():
        if name in given:
            pairs = zip(declared.dims or (), given[name], strict=False)
            named |= {size: length for size, length in pairs if size and isinstance(size, str)}
    first, dims = next((name, declared.dims or ()) for name, declared in model.inputs.items())
    batch = next((given[name][axis] for name in model.inputs if given.get(name, ())[axis:]), 1)
    if first not in given and not is_dynamic(model.inputs[first], axis):
        batch = int(dims[axis])
    if dims[axis:] and is_dynamic(model.inputs[first], axis) and dims[axis]:
        named.setdefault(dims[axis], batch)  # another input may have that name on another axis
    shapes, problems = {}, []
    for name, declared in model.inputs.items():
        sizes = [named.get(size, size) for size in declared.dims or ()]
        if sizes[axis:] and not _is_fixed(sizes[axis]):
            sizes[axis] = batch
        if name in given:
            shapes[name] = tuple(given[name])
        elif declared.dims is not None and all(map(_is_fixed, sizes)):
            shapes[name] = tuple(map(int, sizes))
        else:
            problems.append(_missing_shape(model, name, sizes))
    if problems:
        raise all_at_once(problems)
    return shapes


def _check_given(model: Model, given: Mapping[str, Sequence[int]]) -> None:
    for name, (element, dims) in model.inputs.items():
        if element in (TensorProto.UNDEFINED, TensorProto.STRING):
            raise model.error(
                f"input {name} is not a tensor of numbers.",
                "Export the part of the model that takes tensors.",
            )
        if name in given and dims is not None and len(given[name]) != len(dims):
            cause = f"-shape makes {name} {shape_text(given[name])}, but it has {len(dims)} axes."
            remedy = f"Adapt this flag: {_flag(name, dims)}"
            raise InputError(cause, model.place, remedy=remedy)


def holding(value: Value) -> str:
    """What its synthetic data must be, as an Input's `holds` says it."""
    if value.type == "BOOL" or "mask" in value.name.lower():
        return "MASK"
    narrow = {"UINT8": "BYTES", "UINT16": "BYTES", "INT8": "SIGNED_BYTES", "INT16": "SIGNED_BYTES"}
    return narrow.get(value.type, "ONES" if value.is_integer else "REALS")


def as_layer(blobs: Mapping[str, Value]) -> Fields:
    layer = input_layer({name: value.shape for name, value in blobs.items()})
    if set(holds := list(map(holding, blobs.values()))) != {"REALS"}:  # Caffe lacks this field
        layer["input_param"]["holds"] = holds
    return layer


def not_an_input(model: Model, name: str) -> InputError:
    remedy = did_you_mean(name, model.inputs) or f"The inputs: {listing(list(model.inputs), 10)}."
    cause = f"-shape names {name}, which is not an input."
    return InputError(cause, model.place, remedy=remedy, kind=Kind.NO_SUCH_INPUT, field=name)


def needs_shape(model: Model, name: str) -> InputError:
    return all_at_once([_missing_shape(model, name, model.inputs[name].dims or ())])


def _missing_shape(model: Model, name: str, sizes: Sequence[int | str]) -> Problem:
    if not sizes:
        cause = f"the file does not say what shape the input {name} has."
        return Problem(Kind.MISSING_SHAPE, cause, f"Pass -shape {name}=N,C,H,W.", model.place)
    axes = [str(axis) for axis, size in enumerate(sizes) if not _is_fixed(size)]
    cause = (
        f"the input {name} has no fixed size on {'axes' if axes[1:] else 'axis'} {listing(axes)}."
    )
    remedy = f"Pass {_flag(name, sizes)} with your sizes for the letters."
    return Problem(Kind.MISSING_SHAPE, cause, remedy, model.place)


def _flag(name: str, sizes: Sequence[int | str]) -> str:
    channels_last = len(sizes) > 2 and _is_fixed(sizes[-1]) and not _is_fixed(sizes[1])
    usual = {3: "NCL", 4: "NCHW", 5: "NCDHW"}.get(len(sizes), "N" + "L" * len(sizes))
    letters = f"N{usual[2:]}C" if channels_last else usual
    pairs = zip(sizes, letters, strict=False)
    return f"-shape {name}={','.join(str(n) if _is_fixed(n) else letter for n, letter in pairs)}"
