"""Opens whatever -model names, and hands it to the reader for its kind."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from layertime.errors import InputError, RunError, did_you_mean
from layertime.options.records import NetOptions
from layertime.readers.files import (
    MAX_FILE_BYTES,
    bundled_files,
    check_size,
    is_onnx,
    opened,
    prototxt_text,
    read_on,
    refuse_foreign,
)
from layertime.readers.prototxt.reader import read_prototxt, spec_from_text, states_inference
from layertime.spec.netspec import NetSpec

MAX_ONNX_BYTES = 2**31  # protobuf's own limit
TEXT = "<prototxt>"  # where a message places a line of a model that is in no file
_HEAD = 2**16


@dataclass(frozen=True)
class ModelFile:
    """A model that has been opened. Its mode is known before options are chosen to read it with."""

    # The net, and the files that belong to the model, which a command must not write over.
    read: Callable[[NetOptions], tuple[NetSpec, list[str]]]
    is_for_inference: bool = False


def load_spec(model: str, options: NetOptions | None = None) -> NetSpec:
    """Read a path or a bundled name."""
    spec, _ = open_model(model).read(options or NetOptions())
    return spec


def open_model(model: str) -> ModelFile:
    try:
        with opened(model) as file:  # only once, since it may be a pipe
            head = file.read(_HEAD)
            if not is_onnx(head):
                refuse_foreign(head, model)
            raw = read_on(file, MAX_ONNX_BYTES if is_onnx(head) else MAX_FILE_BYTES, head)
    except (FileNotFoundError, IsADirectoryError) as error:
        otherwise = "is a folder" if isinstance(error, IsADirectoryError) else "no such file"
        bundled = _bundled(model, otherwise)
        return ModelFile(lambda _: bundled)
    if not is_onnx(raw):
        text = prototxt_text(raw, model)
        return ModelFile(partial(_read_text, text, model), states_inference(text, model))
    require_onnx(f"{model} is an ONNX model, and reading it")
    from layertime.readers.onnx.reader import OnnxReader

    reader = OnnxReader(raw, model, Path(model))
    files = [model, *reader.data_files]
    return ModelFile(
        lambda options: (reader.spec_for(options), files), reader.origin.is_for_inference
    )


def _read_text(text: str, file: str, options: NetOptions) -> tuple[NetSpec, list[str]]:
    spec, files = read_prototxt(text, file, options.phase)
    return spec, [file, *files]


def is_prototxt_text(model: object) -> bool:
    """A string with a brace in it that names no file, and does not end as a file's name would."""
    if not isinstance(model, str) or "{" not in model or os.path.exists(model):
        return False
    return not re.fullmatch(r"[^\n#]*\.[A-Za-z]\w*", model)


def load_text(text: str, options: NetOptions) -> NetSpec:
    check_size(len(text), TEXT)
    spec, _ = read_prototxt(text, TEXT, options.phase)
    return replace(spec, name="net") if spec.name == TEXT else spec


def require_onnx(what: str) -> None:
    if importlib.util.find_spec("onnx") is None:
        remedy = 'Install it: pip install ".[onnx]" in layertime\'s checkout, or pip install onnx.'
        raise RunError(f"{what} needs the onnx extra.", remedy=remedy)


def _bundled(name: str, otherwise: str) -> tuple[NetSpec, list[str]]:
    files = bundled_files()
    if name not in files:
        remedy = "Give the path of a prototxt or an ONNX model, or a name from `layertime models`."
        hint = did_you_mean(Path(name).stem, files)
        raise InputError(f"{name}: {otherwise}.", remedy=f"{remedy} {hint}")
    text = files[name].read_text(encoding="utf-8")
    return spec_from_text(text, f"{name}.prototxt"), [str(files[name])]
