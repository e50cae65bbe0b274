"""Builds our CUDA sources and the cuDNN stand-in for the host, with g++."""

import ctypes
import hashlib
import importlib.util
import os
import re
import subprocess
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "simulator"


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


@cache
def host_kernels(source):
    exports = "".join(f"EXPORT({name})\n" for name in re.findall(r"^KERNEL (\w+)", source, re.M))
    code = f'#include "host_cuda.h"\n{source}\n{exports}'
    return ctypes.CDLL(str(build(code, f"-I{HERE}", "-U_FORTIFY_SOURCE", "-Wl,-Bsymbolic")))


def cudnn_stand_in():
    folder = nvidia_folder() / "cudnn" / "lib"
    linking = ("-Wl,--no-as-needed", str(folder / "libcudnn.so.9"), f"-Wl,-rpath,{folder}")
    code = (HERE / "cudnn_stand_in.cpp").read_text()
    return build(code, "-Wno-deprecated-declarations", *cudnn_includes(), *linking)
