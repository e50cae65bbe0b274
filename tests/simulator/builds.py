"""Builds our CUDA sources and the cuDNN stand-in for the host, with g++.

Each is built when first needed. `python -m tests.simulator.builds` builds the kernels ahead, and
needs nothing installed.
"""

import ctypes
import hashlib
import importlib.util
import os
import re
import subprocess
import threading
from functools import cache
from pathlib import Path

from layertime.backends.cuda import sources

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "simulator"
_ONE_AT_A_TIME = threading.Lock()  # a kernel keeps its block and its fibres in globals
OF_INDICES = ("idx", "View", "Sets", "Tables")  # the other FIXED types are made of ints


def nvidia_folder():
    return Path(next(iter(importlib.util.find_spec("nvidia").submodule_search_locations)))


def cudnn_includes():
    return [f"-I{nvidia_folder() / part / 'include'}" for part in ("cudnn", "cu13")]


def build(code, *flags):
    headers = "".join(path.read_text() for path in sorted(HERE.glob("*.h")))
    library = BUILD / f"{hashlib.sha1(f'{code}{headers}{flags}'.encode()).hexdigest()}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++17", "-O2", "-shared", "-fPIC", "-x", "c++", "-", "-x", "none"]
        subprocess.run([*command, *flags, "-o", draft], input=code.encode(), check=True)
        draft.replace(library)
    return library


def for_nvrtc(program):
    """What CuPy is given to compile in place of one of our programs.

    Every geometry is a program of its own, and the tests try thousands. `test_compiled.py` compiles
    every kernel; SIMULATED_NVRTC=1 compiles all that is launched.
    """
    return program if os.environ.get("SIMULATED_NVRTC") else "// runs on the host"


@cache
def _all_kernels(storage_bits, index_bits):
    """One build serves every geometry, because here FIXED parameters are ordinary ones."""
    exports = "".join(
        f"EXPORT({name})\n"
        for name, (file, _) in sources.declarations().items()
        if file != "int8" or storage_bits == 32
    )
    kernels = sources.source(sources.FILES, storage_bits, index_bits)
    code = f'#include "host_cuda.h"\n{kernels}\n{exports}'
    flags = (f"-I{HERE}", "-O1", "-Wl,-Bsymbolic")
    return ctypes.CDLL(str(build(code, *flags)))


@cache
def host_kernel(program):
    """A program's entry point. Its constants are read from the program's text."""
    storage_bits, index_bits = map(int, re.findall(r"#define \w+_BITS (\d+)", program))
    name, call = re.search(r"kernels::(\w+)\((.*)\);", program).groups()
    kernel = getattr(_all_kernels(storage_bits, index_bits), f"launch_{name}")
    kernel.restype = ctypes.c_char_p
    constants = []  # None where the launch passes an argument
    for parameter, text in zip(
        sources.declarations()[name].parameters, call.split(", "), strict=True
    ):
        kind = (
            ctypes.c_int64 if parameter.type in OF_INDICES and index_bits == 64 else ctypes.c_int32
        )
        fields = [int(field) for field in re.findall(r"-?\b\d+", text)]
        constants.append((kind * len(fields))(*fields) if parameter.is_fixed else None)

    def launch(blocks, arguments):
        passed = iter((ctypes.c_void_p * constants.count(None)).from_address(arguments))
        values = [next(passed) if fixed is None else ctypes.addressof(fixed) for fixed in constants]
        with _ONE_AT_A_TIME:
            fault = kernel(blocks, (ctypes.c_void_p * len(values))(*values))
        assert fault is None, f"{name}: {fault.decode()}"

    return launch


def frozen_launch(program, blocks, arguments):
    """A function that runs it at any later time, and the addresses that it was given."""
    sizes, pointers = _passed(program)
    copies = copied(arguments, sizes)

    def run():
        places = (ctypes.c_void_p * len(copies))(*map(ctypes.addressof, copies))
        host_kernel(program)(blocks, ctypes.addressof(places))

    return run, [int.from_bytes(copies[index], "little") for index in pointers]


@cache
def _passed(program):
    """The size of each argument, and which of them are pointers."""
    storage_bits, index_bits = map(int, re.findall(r"#define \w+_BITS (\d+)", program))
    name = re.search(r"kernels::(\w+)\(", program)[1]
    kinds = [p.type for p in sources.declarations()[name].parameters if not p.is_fixed]
    index, wide = index_bits // 8, max(storage_bits, 32) // 8
    sizes = {"int": 4, "idx": index, "Divisor": 3 * index, "wide": wide, "Settings": 3 * wide}
    pointers = [place for place, kind in enumerate(kinds) if kind.endswith("*")]
    return [8 if kind.endswith("*") else sizes[kind] for kind in kinds], pointers


def copied(arguments, sizes):
    """A launch's arguments, as CUDA keeps them."""
    places = (ctypes.c_void_p * len(sizes)).from_address(arguments)
    return [
        (ctypes.c_char * size).from_buffer_copy(ctypes.string_at(place, size))
        for place, size in zip(places, sizes, strict=True)
    ]


def cudnn_stand_in():
    folder = nvidia_folder() / "cudnn" / "lib"
    linking = ("-Wl,--no-as-needed", str(folder / "libcudnn.so.9"), f"-Wl,-rpath,{folder}")
    code = (HERE / "cudnn_stand_in.cpp").read_text()
    return build(code, "-Wno-deprecated-declarations", *cudnn_includes(), *linking)


if __name__ == "__main__":
    for bits in ((32, 32), (16, 32), (64, 32), (32, 64)):
        _all_kernels(*bits)
