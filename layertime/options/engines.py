"""The convolution engines. Flags, help, `auto`, `compare`, `explain` and `check` all read this."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

INT8 = "int8"
PRECISIONS = {"cpu": ("fp32", "fp64"), "gpu": ("fp32", "tf32", "fp16", "fp64", INT8)}
OURS, ONNX_RUNTIME, PYTORCH = RUNTIMES = ("layertime", "onnxruntime", "pytorch")
DEFAULT_ENGINE = "im2col"  # it takes whatever another engine leaves
AUTO = "auto"
TOLERANCES = {"fp64": 1e-10, "fp32": 2e-5, "tf32": 5e-3, "fp16": 1e-2, "int8": 1e-5}
# Those were set for our own kernels on even values. These allow for a net's own values, which can
# cancel more, and for a plug-in's unknown order of sums.
WIDE_TOLERANCES = {"fp32": 1e-4, "fp64": 1e-9}


@dataclass(frozen=True)
class Rounding:
    """One of a library's algorithms that rounds more coarsely than the rest."""

    algorithm: str
    tolerances: Mapping[str, float]  # by precision
    filter_size: tuple[int, ...] | None = None  # if only on these filters


@dataclass(frozen=True)
class Engine:
    name: str
    # For each kind of device, kernel classes as "module:Class": the first that supports a layer
    # runs it. They are imported only when used, so a CPU run never loads CuPy. A plug-in gives
    # the class itself.
    kernels: Mapping[str, Sequence[str | type]]
    precisions: Sequence[str] = PRECISIONS["gpu"]
    int8_kernel: str = ""  # for a GPU; without one, the engine does not compute in int8
    may_refuse: Sequence[tuple[str, str]] = ()  # the precisions and layouts that it need not take
    tolerances: Mapping[str, float] = field(default_factory=dict)  # where it needs wider ones
    coarse_algorithms: Sequence[Rounding] = ()  # the first that matches counts
    takes_workspace: bool = False
    is_plugin: bool = False  # a user's; `auto` never chooses it
    other_names: Sequence[str] = ()  # what people may call it; an error then points them here

    def runs(self, device: str, precision: str) -> bool:
        if precision == INT8 and not self.int8_kernel:
            return False
        return device in self.kernels and precision in self.precisions

    def tolerance(self, precision: str, algorithm: str, filter_size: Sequence[int]) -> float | None:
        """None if the precision's usual one will do."""
        for coarse in self.coarse_algorithms:
            applies = coarse.filter_size in (None, tuple(filter_size))
            if coarse.algorithm == algorithm and applies and precision in coarse.tolerances:
                return coarse.tolerances[precision]
        return self.tolerances.get(precision)

    def kernel_classes(self, device: str) -> list[Any]:
        kinds = self.kernels[device]
        return [pkgutil.resolve_name(kind) if isinstance(kind, str) else kind for kind in kinds]

    def int8_class(self) -> Any:
        return pkgutil.resolve_name(self.int8_kernel)


ENGINES: dict[str, Engine] = {}


def register(engine: Engine) -> None:
    ENGINES[engine.name] = engine


def is_plugin(name: str) -> bool:
    """False also for the names of kernels that are no engine."""
    return name in ENGINES and ENGINES[name].is_plugin


def engine_names(device: str, precision: str) -> list[str]:
    """The engines that can run there, the default first."""
    return [name for name, engine in ENGINES.items() if engine.runs(device, precision)]


_CPU, _GPU = "layertime.backends.cpu.convolution", "layertime.backends.cuda.convolution"

register(
    Engine(
        "im2col",
        {
            "cpu": [
                f"{_CPU}.im2col_threaded:{kind}Im2col" for kind in ("WholeBatch", "Mirrored", "")
            ],
            "gpu": [f"{_GPU}.im2col_cublas:Im2col"],
        },
        int8_kernel=f"{_GPU}.int8_products:Int8Im2col",
    )
)
register(
    Engine(
        "winograd",
        {"cpu": [f"{_CPU}.winograd_rows:NarrowWinograd", f"{_CPU}.winograd:WinogradConvolution"]},
    )
)
register(
    Engine(
        "dft",
        {"cpu": [f"{_CPU}.dft:DftConvolution", f"{_CPU}.dft:DepthwiseDft"]},
        other_names=["fft", "fourier"],
    )
)
register(
    Engine(
        "cudnn",
        {"gpu": [f"{_GPU}.cudnn:Cudnn"]},
        int8_kernel=f"{_GPU}.int8_products:Int8Cudnn",
        may_refuse=[("fp64", "nhwc")],
        tolerances={"fp32": 2e-4},  # it may sum long rows in one run, or go through an FFT
        # Winograd's transforms magnify rounding errors, the more the larger the tile. These are
        # estimates with a margin, and still far below the error of a wrong index.
        coarse_algorithms=[
            Rounding("WINOGRAD_NONFUSED", {"fp32": 2e-2, "tf32": 5e-2, "fp16": 5e-2}, (5, 5)),
            Rounding("WINOGRAD_NONFUSED", {"tf32": 3e-2, "fp16": 4e-2}),
            Rounding("WINOGRAD", {"tf32": 3e-2, "fp16": 4e-2}),
        ],
        takes_workspace=True,
    )
)
