"""What a file's name says about its content."""

from __future__ import annotations

import os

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


def extension_of(path: str) -> str:
    """In lower case, without its dot."""
    _, dot, extension = os.path.basename(path).rpartition(".")
    return extension.lower() if dot else ""


def format_for(path: str) -> str | None:
    """The format of report that a name asks for."""
    return next((name for end, name in _FORMATS.items() if path.lower().endswith(end)), None)


def is_figure(path: str) -> bool:
    return extension_of(path) in FIGURE_KINDS


def is_report(path: str) -> bool:
    """Whether the name is that of a report or a figure."""
    return is_figure(path) or format_for(path) is not None or extension_of(path) == "txt"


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
