"""Finds and reads a model's file, and says what it is if it is no model."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from layertime.errors import InputError, Place, Problem
from layertime.errors.places import shown_name
from layertime.support.text import text_of

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

MAX_FILE_BYTES = 16 * 2**20
_PIECE_BYTES = 2**18
_NET_WORDS = ("layer", "input", "state", "backward")  # its outermost fields have one
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
LFS_REMEDY = "Run `git lfs pull` in its repository, or download the file itself."
HDF5_START = b"\x89HDF\r\n"
_FROM_TORCH = (
    "Build the module in Python, and export it: "
    'torch.onnx.export(module.eval(), (example_input,), "model.onnx"). '
    "Or time it there: layertime.time(module, example=x)."
)
_TORCH_ENDINGS = (".pt", ".pth", ".ckpt", ".safetensors")
_KERAS_ENDINGS = (".h5", ".hdf5", ".keras")


def bundled_files() -> dict[str, Traversable]:
    """The file of each net that ships with layertime, by name."""
    checkout = Path(__file__).parents[2] / "prototxt"
    packaged = resources.files("layertime") / "prototxt"
    folder = packaged if packaged.is_dir() else checkout
    return {
        file.name.removesuffix(".prototxt"): file
        for file in sorted(folder.iterdir(), key=lambda file: file.name)
        if file.name.endswith(".prototxt")
    }


def bundled_nets() -> dict[str, str]:
    """The text of each net that ships with layertime, by name."""
    return {name: file.read_text(encoding="utf-8") for name, file in bundled_files().items()}


@contextlib.contextmanager
def opened(path: str) -> Iterator[BinaryIO]:
    """The caller knows best what to say if there is no such file."""
    try:
        with open(path, "rb") as file:
            yield file
    except (FileNotFoundError, IsADirectoryError, InputError):
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be read: {reason}.", remedy="Check the path.") from None


def read_bytes(path: str, limit: int) -> bytes:
    with opened(path) as file:
        return read_on(file, limit)


def read_on(file: BinaryIO, limit: int, head: bytes = b"") -> bytes:
    """`head` and what follows, up to `limit` + 1 bytes, so that an endless file can be refused.

    It goes piece by piece, because `file.read(n)` reserves n bytes however few there are.
    """
    content = io.BytesIO()
    content.write(head)
    while piece := file.read(min(max(limit + 1 - content.tell(), 0), _PIECE_BYTES)):
        content.write(piece)
    return content.getvalue()


def prototxt_text(raw: bytes, name: str) -> str:
    text = text_of(raw)
    head = text[:4096]
    if len(_CONTROL_CODES.findall(head)) > len(head) // 100:
        raise InputError(
            f"{name}: this is a binary file, such as a .caffemodel, not a prototxt or ONNX.",
            remedy="Give -model the net's text definition (often deploy.prototxt), saved as UTF-8. "
            "Trained weights go to -weights.",
        )
    check_size(len(raw), name)
    check_nothing_lost(raw, text, _NET_WORDS, name, "Save all of it as UTF-8.")
    return text


def check_size(size: int, name: str) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{name}: larger than the limit of 16 MiB.",
            remedy="Remove any weights written into the file.",
        )


def check_nothing_lost(raw: bytes, text: str, words: Iterable[str], name: str, remedy: str) -> None:
    """A part in another encoding turns into other letters, which could pass for a comment.

    Without its zeros, any encoding spells these words as ASCII does. The text must have them all.
    """
    letters = raw.replace(b"\0", b"")
    if any(text.count(word) < letters.count(word.encode()) for word in words):
        cause = "this file changes its encoding half-way."
        raise InputError(cause, Place(name), remedy=remedy)


def decode_name(raw: bytes) -> str:
    """Protobuf's strings are UTF-8. Other bytes are spelt out, so that names stay distinct."""
    return raw.decode("utf-8", "backslashreplace")


def is_lfs_pointer(head: bytes) -> bool:
    return head.startswith(b"version https://git-lfs")


def is_onnx(head: bytes) -> bool:
    """Its first field is the format's version, and that field's tag is a backspace in text."""
    return head.startswith(b"\x08")


def refuse_foreign(head: bytes, name: str) -> None:
    """An error that says how to get a model from this file, if it is of a kind that we know."""
    ending, is_zip = Path(name).suffix.lower(), head.startswith(b"PK\x03\x04")
    # Some prototxts end in .pt, so an ending counts only if the file has nothing of a net's text.
    if re.search(rb"(layers?|net|input)\s*[:{<]", head.replace(b"\0", b"")) and not is_zip:
        ending = ""
    if is_lfs_pointer(head):
        raise InputError(f"{name}: this is a Git LFS pointer, not the model.", remedy=LFS_REMEDY)
    if (
        ending in _TORCH_ENDINGS
        or re.match(rb"\x80[\x02-\x05]", head)
        or (is_zip and b".pkl" in head[:999])
    ):
        cause = f"{name}: this looks like a PyTorch file, which layertime never unpickles."
        raise InputError(cause, remedy=_FROM_TORCH)
    if (
        ending in _KERAS_ENDINGS
        or head.startswith(HDF5_START)
        or (is_zip and b"keras_v" in head[:999])
    ):
        line = f'keras.models.load_model({name!r}).export("model.onnx", format="onnx")'
        cause = f"{name}: this looks like a Keras file, which layertime does not read."
        raise InputError(cause, remedy=f"Export it as ONNX, in Python: {line}")
    if head[4:8] == b"TFL3":
        line = f"python -m tf2onnx.convert --tflite {name} --output model.onnx"
        raise InputError(f"{name}: this is a TensorFlow Lite file.", remedy=f"Convert it: {line}")
    if ending == ".onnx" and (not head or re.match(rb"\s*<", head)):
        cause = f"{name}: this is {'a web page' if head else 'empty'}, not an ONNX model."
        raise InputError(cause, remedy="Copy or download the file itself again.")


def for_a_result(problem: Problem) -> str:
    """In words, with its place given by the file's name alone."""
    place = problem.place and problem.place._replace(file=shown_name(problem.place.file))
    return str(replace(problem, place=place))
