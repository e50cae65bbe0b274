"""Reads trained weights from a .caffemodel: protobuf's binary format, of which little is needed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from layertime.errors import InputError, Place
from layertime.readers.files import HDF5_START, LFS_REMEDY, decode_name, is_lfs_pointer, read_bytes
from layertime.spec.netspec import NetSpec, Weights

MAX_BYTES = 2**31  # protobuf's own limit
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # how a field's value is written

# The numbers of fields in caffe.proto. Layers have had three forms.
_LAYER, _V1_LAYER, _V0_INSIDE_V1 = 100, 2, 1
_NAME_AND_BLOBS = {_LAYER: (1, 7), _V1_LAYER: (4, 6), _V0_INSIDE_V1: (1, 50)}
_OLD_SIZES, _SHAPE, _NUMBERS = (1, 2, 3, 4), 7, {5: "<f4", 8: "<f8"}
_RAW_TYPE, _RAW_DATA, _RAW_TYPES = 10, 12, ("<f8", "<f4", "<f2")  # NVIDIA's


class _DamagedError(Exception):
    pass


def with_caffemodels(spec: NetSpec, files: list[str]) -> NetSpec:
    added = [Weights(file, read_caffemodel(file)) for file in files]
    return replace(spec, weights=(*spec.weights, *added))


def read_caffemodel(path: str) -> dict[str, list[Any]]:
    """Each layer's blobs, by its name."""
    place = Place(path)
    try:
        raw = read_bytes(path, MAX_BYTES)
    except (FileNotFoundError, IsADirectoryError) as error:
        cause = "is a folder." if isinstance(error, IsADirectoryError) else "no such file."
        raise InputError(cause, place, remedy="Check the path of the weights.") from None
    if is_lfs_pointer(raw):
        raise InputError("this is a Git LFS pointer, not the weights.", place, remedy=LFS_REMEDY)
    if raw.startswith(HDF5_START):
        remedy = "In pycaffe, load them and call net.save('weights.caffemodel')."
        raise InputError("weights in HDF5 are not read.", place, remedy=remedy)
    remedy = "Give the weights that Caffe saved, or copy them again."
    try:
        fields = _fields(memoryview(raw))
        layers = [_layer(form, _message(v)) for form, v in fields if form in (_LAYER, _V1_LAYER)]
    except _DamagedError as reason:
        cause = f"this is not a whole .caffemodel: {reason}."
        raise InputError(cause, place, remedy=remedy) from None
    if not any(blobs for _, blobs in layers):
        raise InputError("this file holds no Caffe weights.", place, remedy=remedy)
    # Old nets give a layer's in-place successors its name, and those have no blobs.
    return dict(sorted(layers, key=lambda layer: bool(layer[1])))


def _layer(form: int, message: memoryview) -> tuple[str, list[Any]]:
    name_field, blobs_field = _NAME_AND_BLOBS[form]
    name, blobs = "", []
    for number, value in _fields(message):
        if (form, number) == (_V1_LAYER, _V0_INSIDE_V1):
            return _layer(number, _message(value))
        if number == name_field:
            name = decode_name(bytes(_message(value)))
        elif number == blobs_field:
            blobs.append(_blob(_message(value)))
    return name, blobs


def _blob(message: memoryview) -> Any:
    runs: dict[int, list[memoryview]] = {}
    numbers: dict[int, int] = {}
    for field, value in _fields(message):
        if isinstance(value, int):
            numbers[field] = value
        else:
            runs.setdefault(field, []).append(value)
    if any(field in numbers for field in _OLD_SIZES):
        shape = [numbers.get(field, 0) for field in _OLD_SIZES]
    else:
        shape = [size for run in runs.get(_SHAPE, []) for size in _sizes(run)]
    types = _NUMBERS | {_RAW_DATA: dict(enumerate(_RAW_TYPES)).get(numbers.get(_RAW_TYPE, 0), "")}
    for field, type in types.items():
        parts = runs.get(field, [])
        data = parts[0] if len(parts) == 1 else b"".join(parts)
        is_readable = type and data and len(shape) <= 32
        if is_readable and len(data) == math.prod(shape) * np.dtype(type).itemsize:
            return np.frombuffer(data, type).reshape(shape)
    raise _DamagedError("a blob's values do not fill its shape")


def _sizes(shape: memoryview) -> Iterator[int]:
    for _, value in _fields(shape):
        if isinstance(value, int):
            yield value
            continue
        position = 0
        while position < len(value):
            size, position = _varint(value, position)
            yield size


def _message(value: int | memoryview) -> memoryview:
    if isinstance(value, int):
        raise _DamagedError("it is in another format")
    return value


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Each field's number, and its value: a whole number or some bytes."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, encoding = divmod(tag, 8)
        if not number or encoding not in (_VARINT, _SIZED, *_FIXED_SIZES):
            raise _DamagedError("it is damaged or in another format")
        size = _FIXED_SIZES.get(encoding, 0)
        if not size:
            size, position = _varint(message, position)
        if encoding == _VARINT:
            yield number, size
            continue
        if position + size > len(message):
            raise _DamagedError("it is cut short or in another format")
        yield number, message[position : position + size]
        position += size


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """Seven bits a byte, the lowest first, while the top bit is set. Also gives where it ends."""
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise _DamagedError("it is cut short or in another format")
