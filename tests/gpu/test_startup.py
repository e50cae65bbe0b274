"""What a machine that is not ready is told."""

import re
import sys

import pytest

from tests.simulator.driver import Driver


def error_of(cli):
    done = cli("time -model lenet -batch 1 -iterations 1 -gpu 0")
    assert (done.status, done.out, len(done.err.splitlines())) == (1, "", 1)
    return done.err


def extras_in(text):
    return re.findall(r"\[(cuda\d+)\]", text)


@pytest.fixture
def without_cupy(monkeypatch):
    """Takes the driver to answer with; None for no driver."""

    def install(driver):
        def open_driver():
            if driver is None:
                raise OSError("libcuda.so.1: cannot open shared object file")
            return driver

        monkeypatch.setitem(sys.modules, "cupy", None)
        monkeypatch.setattr("layertime.backends.cuda.startup.open_driver", open_driver)

    return install


@pytest.mark.parametrize(
    ("driver", "message"),
    [
        (None, "error: No NVIDIA driver was found."),
        (Driver(status=34), "error: No NVIDIA driver was found."),
        (Driver(status=100), "There is no GPU 0: CUDA sees 0."),
        (Driver(status=803), "does not start (CUDA error 803)"),
        (Driver(version=11080), "supports only CUDA 11.8"),
        (Driver(capability=(3, 7)), "the oldest supported is 5.0"),
    ],
)
def test_no_install_is_advised_where_none_would_help(cli, without_cupy, driver, message):
    without_cupy(driver)
    error = error_of(cli)
    assert message in error and "pip" not in error


@pytest.mark.parametrize(
    ("capability", "version", "extra"),
    [
        ((7, 5), 13000, "cuda13"),
        ((12, 0), 14000, "cuda13"),
        ((7, 0), 13000, "cuda12"),
        ((5, 0), 12000, "cuda12"),
        ((9, 0), 12090, "cuda12"),
    ],
)
def test_the_one_extra_that_suits_is_named(cli, without_cupy, capability, version, extra):
    without_cupy(Driver(capability, version))
    error = error_of(cli)
    assert "needs CuPy, which is not installed" in error and extras_in(error) == [extra]


def test_an_nvrtc_of_another_cuda_is_refused(card, cli, monkeypatch):
    monkeypatch.setattr("cupy.cuda.runtime.runtimeGetVersion", lambda: 12090)
    monkeypatch.setattr(card.driver, "capability", (6, 1))
    error = error_of(cli)
    assert "CuPy is for CUDA 12, but it has loaded NVRTC 13." in error
    assert "fresh virtual environment" in error and extras_in(error) == ["cuda12"]


def test_a_missing_library_is_installed_beside_the_cupy_that_is_there(card, cli, monkeypatch):
    def missing():
        raise RuntimeError("libnvrtc.so.12 was not found")

    monkeypatch.setattr("cupy.cuda.runtime.runtimeGetVersion", lambda: 12090)
    monkeypatch.setattr("cupy_backends.cuda.libs.nvrtc.getVersion", missing)
    assert extras_in(error_of(cli)) == ["cuda12"]


def test_a_missing_cublas_is_foreseen(card, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.libs", None)
    error = error_of(cli)
    assert "cuBLAS does not load" in error and extras_in(error) == ["cuda13"]


def test_an_old_cupy_is_not_mixed_with_a_new_one(card, cli, monkeypatch):
    monkeypatch.setattr("cupy.__version__", "13.6.0")
    assert "needs CuPy 14, not 13.6.0. Make a fresh virtual environment" in error_of(cli)


def test_a_card_too_full_to_start_on(card, cli, monkeypatch):
    def full():
        raise RuntimeError("cudaErrorMemoryAllocation: out of memory")

    monkeypatch.setattr("cupy.cuda.runtime.memGetInfo", full)
    assert "too little free memory to start CUDA" in error_of(cli)
