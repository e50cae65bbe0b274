"""Tuned and plain kernels against what real Caffe, and OpenCV, computed."""

import numpy as np
import pytest

from layertime.backends.cpu import device
from layertime.backends.plain import Plain
from layertime.layers.convolution import Convolution
from tests.helpers import plan_of
from tests.recordings import CAFFE, OPENCV, engines_of, expected_engine, open_recording, replay


def stem(path):
    return path.stem


def has_convolution(path):
    case = np.load(path)
    steps = plan_of(str(case["prototxt"]), phase=str(case["phase"])).steps
    return any(isinstance(step.layer, Convolution) for step in steps)


@pytest.mark.parametrize("path", CAFFE + OPENCV, ids=stem)
def test_tuned(path, tmp_path):
    case, net = open_recording(path, tmp_path)
    replay(case, net)
    for layer, engine in engines_of(net):
        assert engine in expected_engine(layer, "im2col"), layer.spec.name


@pytest.mark.parametrize("path", CAFFE + OPENCV, ids=stem)
def test_plain_in_float64(path, tmp_path, monkeypatch):
    monkeypatch.setattr(device.Cpu, "kernel", lambda self, step, engine: Plain(step, self))
    case, net = open_recording(path, tmp_path, precision="fp64")
    replay(case, net)
    assert {engine for _, engine in engines_of(net)} == {"plain"}


@pytest.mark.parametrize("asked", ["winograd", "dft", "auto"])
@pytest.mark.parametrize("path", [path for path in CAFFE if has_convolution(path)], ids=stem)
def test_engines(path, asked, tmp_path, monkeypatch):
    def dft_wins(device, passes):  # timings must not decide what is tested
        return "dft" if "dft" in passes else "im2col"

    monkeypatch.setattr("layertime.measure.setup.fastest", dft_wins)
    case, net = open_recording(path, tmp_path, conv=asked)
    replay(case, net)
    for layer, engine in engines_of(net):
        assert engine in expected_engine(layer, asked.replace("auto", "dft")), layer.spec.name


@pytest.mark.parametrize("asked", ["winograd", "dft"])
def test_a_recording_reaches_each_engine_with_a_stride(asked, tmp_path):
    _, net = open_recording(CAFFE[0].with_name("net_mini_caffenet.npz"), tmp_path, conv=asked)
    first, engine = engines_of(net)[1]
    assert first.conv.window.stride > (1, 1) and engine == asked
