"""Tuned and plain kernels against what real Caffe, and OpenCV, computed."""

import pytest

from layertime.backends.cpu import device
from layertime.backends.plain import Plain
from tests.recordings import CAFFE, OPENCV, open_recording, replay


def stem(path):
    return path.stem


@pytest.mark.parametrize("path", CAFFE + OPENCV, ids=stem)
def test_tuned(path, tmp_path):
    replay(*open_recording(path, tmp_path))


@pytest.mark.parametrize("path", CAFFE + OPENCV, ids=stem)
def test_plain_in_float64(path, tmp_path, monkeypatch):
    monkeypatch.setattr(device.Cpu, "kernel", lambda self, step, engine: Plain(step, self))
    replay(*open_recording(path, tmp_path, precision="fp64"))


@pytest.mark.parametrize("engine", ["winograd", "dft", "auto"])
@pytest.mark.parametrize("path", [p for p in CAFFE if p.stem.startswith(("conv", "net"))], ids=stem)
def test_engines(path, engine, tmp_path):
    replay(*open_recording(path, tmp_path, conv=engine))
