"""An ONNX model on the card."""

import contextlib

import numpy as np
import pytest

import layertime
from layertime.options.records import LAYOUTS
from tests.gpu.helpers import REAL_GPU
from tests.helpers import assert_close
from tests.readers.onnx.graphs import Graph, random_feeds, runtime_outputs
from tests.simulator.plain_layers import plain_layers_in_numpy


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stored_weights_and_constants_reach_the_card(gpu, layout, request, tmp_path):
    g = Graph(x=(2, 3, 9, 8))
    y = g.Conv(
        g.Sub("x", g.weights(3, 1, 1)), g.weights(8, 3, 3, 3), g.weights(8), pads=[0, 1, 1, 0]
    )
    y = g.Mul(g.HardSwish(y), g.random.integers(0, 2, (1, 8, 8, 7)).astype(float))
    path = g.save(g.Gemm(g.Flatten(y), g.weights(448, 5), out="y"), path=str(tmp_path / "m.onnx"))
    with contextlib.ExitStack() as stack:
        if not REAL_GPU:
            stack.enter_context(plain_layers_in_numpy(request.getfixturevalue("card")))
        net = layertime.Net(path, layertime.TEST, gpu=gpu, layout=layout)
        feeds = random_feeds(net)
        assert_close(net.forward(**feeds)["y"].get(), runtime_outputs(path, feeds)["y"])


@pytest.mark.parametrize("op", ["ReduceMean", "AveragePool"])
def test_a_mean_of_equal_whole_numbers_is_exact(gpu, op, tmp_path):
    g, x = Graph(x=(1, 1, 8, 41)), np.arange(1, 9, dtype=np.float32).repeat(41)
    settings = {"axes": [3]} if op == "ReduceMean" else {"kernel_shape": [1, 41]}
    path = g.save(getattr(g, op)("x", out="y", **settings), path=str(tmp_path / "m.onnx"))
    y = layertime.Net(path, layertime.TEST, gpu=gpu).forward(x=x.reshape(1, 1, 8, 41))["y"]
    assert y.get().ravel().tolist() == [*range(1, 9)]
