"""What the compiler makes of the GPU kernels that a net launches. It needs no card.

    pip install ".[cuda13]"
    python benchmarks/kernels.py --model caffenet --precision fp16 --layout nhwc

It shows code, never speed. It exits with 1 if a kernel spills, keeps an array in local memory, or
divides integers by a value that is only known at run time.
"""

import argparse
import contextlib
import re
import sys
import time
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from cuda.pathfinder import find_nvidia_header_directory
from cupy_backends.cuda.libs import nvrtc
from tabulate import tabulate

from layertime.backends.cuda.compiling import variants_of
from layertime.backends.cuda.device import Gpu
from layertime.backends.cuda.launcher import Launcher
from layertime.backends.cuda.sources import NVRTC_OPTIONS
from layertime.backends.device import Device
from layertime.binding.bound import SlotArrays
from layertime.binding.memory import choose_kernels
from layertime.graph.planner import make_plan
from layertime.options.records import LAYOUTS, DeviceOptions, NetOptions
from layertime.readers.loading import load_spec

H100_MULTIPROCESSORS, H100_BYTES = 132, 80 << 30


class Compiled(NamedTuple):
    registers: int
    spilled_bytes: int
    stack_bytes: int
    widest_load: int  # bits, from global memory
    widest_store: int
    divisions: int  # of integers, by a run-time value, anywhere in the kernel
    warnings: int
    seconds: float


class Unwritten(np.ndarray):
    """Host memory that nothing touches, with CuPy's way of giving its address."""

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)


class NoCard(Gpu):
    """Chooses kernels as a card would, and runs nothing."""

    def __init__(self, options):
        Device.__init__(self, options)
        self.multiprocessors, self.memory_bytes = H100_MULTIPROCESSORS, H100_BYTES
        self._float_launch = Launcher(np.float32)
        self._counter = np.zeros(1, np.uint64).view(Unwritten)
        self.blas = self.int8_blas = SimpleNamespace(gemm=lambda *_: None)
        self.timeline = SimpleNamespace(lap=lambda _: None)

    def running(self):
        return contextlib.nullcontext()

    def bytes(self, count):
        return np.empty(count, np.uint8).view(Unwritten)

    def zeros(self, slot):
        return np.empty(slot.shape, self.dtype).view(Unwritten)


def launched(plan, options):
    """Each variant of a kernel that one iteration launches, and the first layer to do so."""
    device, found = NoCard(options), {}
    kernels, arrays = choose_kernels(plan, device), SlotArrays(device)
    Device.provide(device, kernels)
    for kernel in kernels:
        for variant in variants_of(kernel, arrays.of_step(kernel.step)):
            found.setdefault(variant, kernel.step.name)
    return found


def compile_program(text, architecture=90):
    """With CuPy's options, and the assembler's report in the log."""
    options = [
        *NVRTC_OPTIONS,
        "-ftz=true",
        "--device-as-default-execution-space",
        f"-arch=sm_{architecture}",
        f"-I{find_nvidia_header_directory('cudart')}",
        "--ptxas-options=--verbose",
    ]
    start = time.perf_counter()
    program = nvrtc.createProgram(text, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        log, ptx = nvrtc.getProgramLog(program), nvrtc.getPTX(program).decode()
    except nvrtc.NVRTCError:
        raise RuntimeError(nvrtc.getProgramLog(program)) from None
    finally:
        nvrtc.destroyProgram(program)
    return Compiled(
        registers=int(re.search(r"Used (\d+) registers", log)[1]),
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes spill", log))),
        stack_bytes=sum(map(int, re.findall(r"(\d+) bytes stack frame", log))),
        widest_load=_widest(ptx, "ld"),
        widest_store=_widest(ptx, "st"),
        divisions=len(re.findall(r"\b(?:div|rem)\.[su]\d+\s[^;]*,\s*%\w+;", ptx)),
        warnings=log.count("warning"),
        seconds=time.perf_counter() - start,
    )


def _widest(ptx, instruction):
    accesses = re.findall(rf"\b{instruction}\.global(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)", ptx)
    return max((int(count or 1) * int(bits) for count, bits in accesses), default=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="caffenet")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "fp16", "fp64", "int8"])
    parser.add_argument("--layout", default="nchw", choices=LAYOUTS)
    parser.add_argument("--architecture", type=int, default=90, help="90 stands for sm_90")
    flags = parser.parse_args()
    net = NetOptions(batch=flags.batch)
    if flags.precision == "int8":
        net = NetOptions(batch=flags.batch, phase="TEST", backward="none")
    plan = make_plan(load_spec(flags.model, net), net)
    options = DeviceOptions(gpu=0, conv="im2col", precision=flags.precision, layout=flags.layout)
    rows = [
        (layer, variant.name, compile_program(variant.program(), flags.architecture))
        for variant, layer in launched(plan, options).items()
    ]
    headers = ["first used by", "kernel", "registers", "spilled B", "stack B"]
    headers += ["load bits", "store bits", "divisions"]
    print(tabulate([(layer, name, *code[:6]) for layer, name, code in rows], headers))
    seconds = sum(code.seconds for *_, code in rows)
    print(f"\n{len(rows)} kernels for sm_{flags.architecture}, compiled in {seconds:.1f} s.")
    return int(any(code.spilled_bytes or code.stack_bytes or code.divisions for *_, code in rows))


if __name__ == "__main__":
    sys.exit(main())
