"""Our declarations against NVIDIA's headers."""

import ctypes
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from layertime.backends.cuda.convolution import cudnn_library as c
from layertime.backends.cuda.convolution.cudnn_library import candidates
from layertime.backends.cuda.sensors import Sensors
from layertime.layers.base import Layer
from tests.manual import has_kernel, tuned_in_docs
from tests.simulator import builds


def compile_assertions(header, assertions, prelude=""):
    code = f"#include <{header}>\n#include <cstddef>\n#include <type_traits>\n{prelude}\n"
    code += "".join(f'static_assert({claim}, "{claim}");\n' for claim in assertions)
    command = [
        "g++",
        "-std=c++17",
        "-fsyntax-only",
        "-w",
        *builds.cudnn_includes(),
        "-x",
        "c++",
        "-",
    ]
    done = subprocess.run(command, input=code, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


# Reduces each C type to how it is passed: i for int or enum, p for a pointer, and so on.
SHAPES = """
template <class T> constexpr char shape() {
  if constexpr (std::is_void_v<T>) return 'v';
  else if constexpr (std::is_pointer_v<T>) return 'p';
  else return std::is_same_v<T, size_t> ? 'z' : std::is_same_v<T, long long> ? 'l'
            : std::is_same_v<T, double> ? 'd'
            : sizeof(T) == 4 && !std::is_floating_point_v<T> ? 'i' : '?';
}
template <class R, class... A> constexpr bool passes(R (*)(A...), const char* wanted) {
  return shape<R>() == *wanted++ && ((shape<A>() == *wanted++) && ...) && !*wanted;
}"""


def passing(name, result, parameters):
    letters = {None: "v", ctypes.c_int: "i", ctypes.c_size_t: "z", ctypes.c_double: "d"}
    letters[ctypes.c_longlong] = "l"
    shape = ", ".join(repr(letters.get(kind, "p")) for kind in (result, *parameters))
    return f"[] {{ constexpr char s[] = {{{shape}, 0}}; return passes({name}, s); }}()"


def test_cublas_declarations_match_its_header_and_its_library(card):
    from cuda.pathfinder import load_nvidia_dynamic_lib

    from layertime.backends.cuda.blas import SIGNATURES

    library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    assert all(hasattr(library, name) for name in SIGNATURES)
    # Its C++ overloads would make the names ambiguous, so only the declarations are taken.
    header = (builds.nvidia_folder() / "cu13" / "include" / "cublas_api.h").read_text()
    types = "cublasStatus_t cublasMath_t cublasOperation_t cublasComputeType_t cublasGemmAlgo_t"
    prelude = "".join(
        re.search(rf"typedef enum \{{[^}}]*\}} {t};", header)[0] for t in types.split()
    )
    prelude += "typedef struct cublasContext* cublasHandle_t;"
    for name in SIGNATURES:
        prelude += "cublasStatus_t " + re.search(rf"\b{name}\([^)]*\);", header)[0]
    claims = [passing(name, ctypes.c_int, parameters) for name, parameters in SIGNATURES.items()]
    compile_assertions("driver_types.h", claims, f"#include <library_types.h>\n{prelude}{SHAPES}")


def test_cudnn_declarations_match_its_header(simulator_parts):
    claims = [passing(name, *signature) for name, signature in c.SIGNATURES.items()]
    public = {name: value for name, value in vars(c).items() if not name.startswith("_")}
    enums = [name for name, value in public.items() if name.isupper() and isinstance(value, int)]
    claims += [f"CUDNN_{name} == {getattr(c, name)}" for name in enums]
    for direction, short in zip(
        c.DIRECTIONS.values(), ("Fwd", "BwdData", "BwdFilter"), strict=True
    ):
        names, struct = (*direction.algorithms, "COUNT"), f"cudnnConvolution{short}AlgoPerf_t"
        claims += [f"{direction.algorithm_prefix}{name} == {n}" for n, name in enumerate(names)]
        claims.append(f"sizeof({struct}) == {ctypes.sizeof(c.Performance)}")
        claims += [
            f"offsetof({struct}, {f}) == {getattr(c.Performance, f).offset}"
            for f, _ in c.Performance._fields_
        ]
    assert len(enums) == 24
    compile_assertions("cudnn.h", claims, SHAPES)


def test_cublas_and_runtime_numbers_match_their_headers(card):
    from layertime.backends.cuda import blas, device, startup

    numbers = {
        "CUDA_R_16F": blas.DATA_TYPES[np.float16],
        "CUDA_R_32F": blas.DATA_TYPES[np.float32],
        "CUDA_R_64F": blas.DATA_TYPES[np.float64],
        "CUDA_R_8I": blas.DATA_TYPES[np.int8],
        "CUDA_R_32I": blas.DATA_TYPES[np.int32],
        "CUBLAS_COMPUTE_32I": blas.COMPUTE_TYPES["int8"],
        "CUBLAS_COMPUTE_32F": blas.COMPUTE_TYPES["fp32"],
        "CUBLAS_COMPUTE_64F": blas.COMPUTE_TYPES["fp64"],
        "CUBLAS_COMPUTE_32F_FAST_TF32": blas.COMPUTE_TYPES["tf32"],
        "CUBLAS_GEMM_DEFAULT": blas.DEFAULT_ALGORITHM,
        "CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION": blas.NO_REDUCED_PRECISION_SUMS,
        "CUBLAS_STATUS_NOT_SUPPORTED": blas.STATUS_NOT_SUPPORTED,
        "cudaDevAttrClockRate": device._CLOCK_ATTRIBUTES["clock_mhz"],
        "cudaDevAttrMemoryClockRate": device._CLOCK_ATTRIBUTES["memory_clock_mhz"],
        "cudaDevAttrMultiProcessorCount": device._MULTIPROCESSOR_COUNT,
        "CUDA_ERROR_STUB_LIBRARY": startup.ERROR_STUB_LIBRARY,
        "CUDA_ERROR_NO_DEVICE": startup.ERROR_NO_DEVICE,
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": startup.CAPABILITY_MAJOR,
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": startup.CAPABILITY_MINOR,
    }
    folder = builds.nvidia_folder() / "cu13" / "include"
    headers = "".join(
        (folder / name).read_text()
        for name in ("library_types.h", "cublas_api.h", "driver_types.h", "cuda.h")
    )
    assert {
        name: int(re.search(rf"\b{name} *= *(-?\d+)", headers)[1]) for name in numbers
    } == numbers


def test_the_library_is_found_in_wheels_and_on_the_windows_path(write, tmp_path, monkeypatch):
    files = [
        str(write("", name))
        for name in (
            "nvidia/cudnn/lib/libcudnn.so.9",
            "nvidia/cudnn/bin/cudnn64_9.dll",
            "bin/cudnn64_9.dll",
        )
    ]
    monkeypatch.setattr(
        "importlib.util.find_spec",
        lambda name: SimpleNamespace(submodule_search_locations=[tmp_path / name]),
    )
    monkeypatch.delenv("LAYERTIME_CUDNN", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert candidates("linux") == [files[0], "libcudnn.so.9"]
    assert candidates("win32") == [*files[1:], "cudnn64_9.dll"]


@pytest.mark.parametrize("has_counter", [True, False])
def test_energy_and_throttling(simulator_parts, monkeypatch, has_counter):
    import pynvml

    now = [0.0]

    def energy(card):
        if not has_counter:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return int(now[0] * 200_000)

    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByPciBusId": {"0000:01:00.0": "card"}.get,
        "nvmlDeviceGetTotalEnergyConsumption": energy,
        "nvmlDeviceGetPowerUsage": lambda card: 100_000,
        "nvmlDeviceGetCurrentClocksEventReasons": lambda card: (
            pynvml.nvmlClocksEventReasonSwThermalSlowdown
        ),
        "nvmlDeviceGetClockInfo": lambda card, kind: {pynvml.NVML_CLOCK_SM: 900}[kind],
        "nvmlDeviceGetMaxClockInfo": lambda card, kind: 1800,
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    readings = Sensors("0000:01:00.0", lambda: now[0]).measure(
        lambda: now.insert(0, now[0] + 0.25), images=100
    )
    watts = 200 if has_counter else 100
    assert readings.energy == {
        "watts": watts,
        "joules_per_image": watts / 400,
        "images_per_s_per_watt": 400 / watts,
        "seconds": 2,
    }
    assert "throttled to 900 of 1800 MHz by heat" in readings.warnings[0]


def test_missing_nvml_only_drops_the_readings(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    sensors = Sensors("0000:01:00.0")
    assert sensors.describe() == {} and sensors.measure(pytest.fail, 1).energy is None


def test_every_layer_is_listed_with_its_gpu_kernel(card):
    from layertime.backends.cuda.device import KERNELS

    assert tuned_in_docs(2) == {
        name: has_kernel(kind, KERNELS) for name, kind in Layer.registry.items()
    }
