"""Output files: how they are written, and what their names promise.

A failure leaves the old file as it was. A stream is added to instead.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import stat
import sys
import tempfile
import uuid
from pathlib import Path

from layertime.errors import InputError, RunError

_STANDARD_STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_DESCRIPTOR = re.compile(r"/+(?:dev|proc/self)/fd/(\d{1,9})")
_CAUSES = {errno.ENOENT: "its folder does not exist", errno.EBADF: "it is not open for writing"}
FIGURE_KINDS = ("png", "svg")
_FORMATS = {
    ".trace.json": "trace",
    ".trace": "trace",
    ".json": "json",
    ".md": "markdown",
    ".markdown": "markdown",
    ".csv": "csv",
    ".html": "html",
    ".htm": "html",
    ".log": "caffe",
}
# Kinds of file that layertime never writes.
_IMAGES = "avif bmp emf eps gif heic ico jpeg jpg pdf ps svgz tif tiff webp"
_OFFICE = "doc docx odp ods odt ppt pptx rtf xls xlsx"
_ARCHIVES = "7z bz2 gz rar tar tgz xz zip zst"
_DATA = "db feather h5 hdf5 mat npy npz parquet pickle pkl sqlite"
_WEIGHTS = "binaryproto caffemodel onnx pb pt pth safetensors solverstate"
_BINARY = f"{_IMAGES} {_OFFICE} {_ARCHIVES} {_DATA} {_WEIGHTS}".split()
_OTHER_TEXT = ("ipynb", "jsonl", "prototxt", "py", "tex", "toml", "tsv", "xml", "yaml", "yml")


def write_file(path: str, content: bytes) -> None:
    _check_names_a_file(path)
    try:
        if (descriptor := descriptor_of(path)) is not None:
            _write_descriptor(descriptor, content)
        elif is_stream(path):
            with open(path, "ab") as stream:
                stream.write(content)
        else:
            _replace(Path(os.path.realpath(path)), content)
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror}.", remedy="Choose another path."
        ) from None


def _replace(target: Path, content: bytes) -> None:
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        draft.write_bytes(content)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _write_descriptor(descriptor: int, content: bytes) -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()  # what the program has printed comes first
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)


def check_writable(path: str) -> None:
    """Refuse now what `write_file` would fail on after a long run."""
    _check_names_a_file(path)
    try:
        target = Path(os.path.realpath(path))
        if target.is_dir():
            raise InputError(f"{path} is a folder.", remedy="Give the name of a file in it.")
        if (descriptor := descriptor_of(path)) is not None:
            os.write(descriptor, b"")  # which fails unless it is open for writing
            return
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(0, "it is read-only")
        if not is_stream(path):
            tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        cause = _CAUSES.get(error.errno or 0, error.strerror)
        raise InputError(f"cannot write {path}: {cause}.", remedy="Choose another path.") from None


def _check_names_a_file(path: str) -> None:
    if not path:
        raise InputError("The name of the file to write is empty.", remedy="Give it a name.")
    if path.endswith(("/", os.sep)):
        raise InputError(f"{path} is a folder.", remedy="Give the name of a file in it.")


def is_stream(path: str) -> bool:
    """A pipe, a device or an open descriptor must be written to, not replaced."""
    return descriptor_of(path) is not None or (os.path.exists(path) and not os.path.isfile(path))


def descriptor_of(path: str) -> int | None:
    """This process's open descriptor that a path means, such as 1 for /dev/stdout.

    Opening such a path anew would ignore the shell's `>>`, and erase the file behind it.
    """
    for descriptor in (1, 2):
        if _is_redirected_to(descriptor, path):
            return descriptor
    path = os.path.abspath(path)
    numbered = _DESCRIPTOR.fullmatch(path)
    return int(numbered[1]) if numbered else _STANDARD_STREAMS.get(path)


def _is_redirected_to(descriptor: int, path: str) -> bool:
    try:
        found = os.stat(path)
        # Windows gives pipes and devices no number, so they would all look the same.
        has_identity = found.st_ino != 0 and not stat.S_ISCHR(found.st_mode)
        return has_identity and os.path.samestat(found, os.fstat(descriptor))
    except OSError:
        return False


def is_same_file(first: str, second: str) -> bool:
    """Under any spelling or link, and whether or not the file exists yet."""
    try:
        return os.path.samefile(first, second)
    except OSError:
        paths = {os.path.normcase(os.path.realpath(path)) for path in (first, second)}
        return len(paths) == 1


def extension_of(path: str) -> str:
    """In lower case, without its dot."""
    _, dot, extension = os.path.basename(path).rpartition(".")
    return extension.lower() if dot else ""


def format_for(path: str) -> str | None:
    """The format of report that a name asks for."""
    return next((name for end, name in _FORMATS.items() if path.lower().endswith(end)), None)


def is_figure(path: str) -> bool:
    return extension_of(path) in FIGURE_KINDS


def is_prototxt(path: str) -> bool:
    return extension_of(path) == "prototxt"


def misleads(path: str, written_format: str) -> bool:
    """Whether the name promises something other than this format."""
    extension = extension_of(path)
    if written_format == "prototxt" and extension in ("prototxt", "pt"):  # both are in use
        return False
    if is_figure(path) or extension in (*_BINARY, *_OTHER_TEXT):
        return True
    if extension == "log":
        return written_format not in ("caffe", "table")
    if extension == "json" and written_format == "trace":
        return False
    return format_for(path) not in (None, written_format)
