"""Turns a kernel in `kernels/` into a program for NVRTC, with its geometry as constants."""

from __future__ import annotations

import re
from functools import cache
from importlib import resources
from typing import NamedTuple

HEADERS = ("common", "packs", "windows")
# Each file, and the earlier ones that it builds on.
FILES = {
    "formulas": (),
    "views": (),
    "thread_groups": (),
    "elementwise": (),
    "activation": ("formulas",),
    "channelwise": (),
    "fused": ("formulas", "channelwise"),
    "strided": ("views", "thread_groups"),
    "softmax": ("views", "thread_groups"),
    "standardizing": ("views", "thread_groups"),
    "gather": (),
    "lrn": (),
    "pooling": (),
    "depthwise": (),
    "im2col": (),
    "int8": ("im2col",),
}
NVRTC_OPTIONS = ("--std=c++17",)
Constant = int | tuple[int, ...]  # a number, or the fields of a struct


class Parameter(NamedTuple):
    text: str  # as declared
    type: str  # such as `real*`
    name: str
    is_fixed: bool


class Declaration(NamedTuple):
    file: str
    parameters: list[Parameter]


class Variant(NamedTuple):
    """One kernel as it is compiled. Layers with equal variants share the compiled code."""

    name: str
    storage_bits: int
    index_bits: int
    constants: tuple[Constant, ...]  # one for each FIXED parameter

    def program(self) -> str:
        """Only this kernel is called, so the compiler drops the others in its file."""
        file, parameters = declarations()[self.name]
        files, constants = (*FILES[file], file), iter(self.constants)
        passed = ", ".join(p.text for p in parameters if not p.is_fixed)
        arguments = ", ".join(
            _literal(next(constants)) if p.is_fixed else p.name for p in parameters
        )
        return (
            f"{source(files, self.storage_bits, self.index_bits)}"
            f'extern "C" __global__ void {self.name}({passed}) {{\n'
            f"  kernels::{self.name}({arguments});\n}}\n"
        )


def source(files: tuple[str, ...], storage_bits: int, index_bits: int) -> str:
    """The headers and some files of kernels, without an entry point."""
    return (
        f"#define STORAGE_BITS {storage_bits}\n#define INDEX_BITS {index_bits}\n"
        f"{''.join(map(_code, HEADERS))}namespace kernels {{\n{''.join(map(_code, files))}}}\n"
    )


@cache
def declarations() -> dict[str, Declaration]:
    return {
        name: Declaration(file, [_parameter(text) for text in parameters.split(",")])
        for file in FILES
        for name, parameters in re.findall(r"^KERNEL (\w+)\(([^)]*)\)", _code(file), re.M)
    }


@cache
def enumerator(name: str) -> int:
    """The number that a name has in its `enum`, in any of the files."""
    bodies = [
        body for file in FILES for body in re.findall(r"^enum \w+ {([^}]*)}", _code(file), re.M)
    ]
    [names] = [names for body in bodies if name in (names := re.findall(r"\w+", body))]
    return names.index(name)


@cache
def _code(file: str) -> str:
    path = resources.files("layertime.backends.cuda") / "kernels" / f"{file}.cu"
    # The comments are not ASCII, which Windows trips on.
    return re.sub(r"//.*", "", path.read_text(encoding="utf-8"))


def _parameter(text: str) -> Parameter:
    words = [word for word in text.split() if word not in ("const", "FIXED")]
    return Parameter(text.strip(), words[0], words[-1], "FIXED" in text)


def _literal(constant: Constant) -> str:
    if isinstance(constant, tuple):
        return "{" + ",".join(map(_literal, constant)) + "}"
    return str(int(constant))
