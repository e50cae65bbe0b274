"""Quantised graphs agree with ONNX Runtime to one step, and say what was really timed."""

import numpy as np
import pytest
from onnx import TensorProto

import layertime
from tests.readers.onnx.graphs import Graph, runtime_outputs, types_of

MAPS, RUNTIME, STEP = (2, 3, 6, 6), {"domain": "com.microsoft"}, 0.03


def grid(g, scale=STEP, zero_point=120):
    return scale, g.exactly(np.uint8(zero_point))


def weights(g, *shape, channels=()):
    """With a scale and a zero point. Of 7 bits, since some processors' sums saturate with 8."""
    values = g.exactly(g.random.integers(-63, 64, shape, np.int8))
    return values, g.random.uniform(0.003, 0.006, channels), g.exactly(np.zeros(channels, np.int8))


def bias(g, count):
    return g.exactly(g.random.integers(-4000, 4000, count, np.int32))


def quantized(g, x="x"):
    return g.QuantizeLinear(x, *grid(g)), *grid(g)


def qdq(g):
    """The output's zero point of 0 does the work of a ReLU."""
    w = g.DequantizeLinear(*weights(g, 4, 3, 3, 3, channels=4), axis=0)
    y = g.Conv(g.DequantizeLinear(*quantized(g)), w)
    return g.DequantizeLinear(g.QuantizeLinear(y, *grid(g, STEP, 0)), *grid(g, STEP, 0))


def by_channel(g):
    each = np.float32([0.01, 0.02, 0.03]), g.exactly(np.int8([-9, 0, 30]))
    return g.DequantizeLinear(g.QuantizeLinear("x", *each, **RUNTIME), *each, **RUNTIME)


def qlinear(op, operands, **attributes):
    """`operands` gives those between the input's and the output's grid, and any after."""

    def build(g):
        x = g.Flatten("x") if "Gemm" in op else "x"
        middle, last = operands(g)
        y = getattr(g, op)(*quantized(g, x), *middle, *grid(g, STEP, 90), *last, **attributes)
        return g.DequantizeLinear(y, *grid(g, STEP, 90))

    return build


def alone(g):
    return (), ()


def beside_another(g):
    return quantized(g, g.Tanh("x")), ()


def concat(g):
    y = g.QLinearConcat(*grid(g, 0.02), *quantized(g), *quantized(g, g.Neg("x")), axis=1, **RUNTIME)
    return g.DequantizeLinear(y, *grid(g, 0.02))


def dynamic(op, *shape):
    def build(g):
        x, scale, zero_point = g.DynamicQuantizeLinear("x", parts=3)
        w, w_zero = g.random.integers(0, 256, shape, np.uint8), np.uint8(125)
        settings = {"pads": [1] * 4} if op == "ConvInteger" else {}
        sums = getattr(g, op)(x, g.exactly(w), zero_point, g.exactly(w_zero), **settings)
        scale = g.Mul(scale, 0.0025)
        shift = g.Cast(g.Floor(g.Div(g.weights(6), scale)), to=TensorProto.INT32)
        return g.Mul(g.Cast(g.Add(sums, shift), to=TensorProto.FLOAT), scale)

    return build


def to_float(g):
    (x, *x_grid), (w, *w_grid) = quantized(g), weights(g, 6, 4, channels=4)
    grids = x_grid[0], w_grid[0], x_grid[1], w_grid[1]
    return g.MatMulIntegerToFloat(x, w, *grids, g.weights(4), **RUNTIME)


GRAPHS = {
    "QDQ": qdq,
    "by channel": by_channel,
    "QLinearConv": qlinear(
        "QLinearConv", lambda g: (weights(g, 4, 3, 3, 3, channels=4), [bias(g, 4)]), pads=[1] * 4
    ),
    "QLinearMatMul": qlinear("QLinearMatMul", lambda g: (weights(g, 6, 4, channels=4), ())),
    "QGemm": qlinear(
        "QGemm",
        lambda g: ([*weights(g, 5, 108, channels=5), bias(g, 5)], ()),
        transB=1,
        alpha=0.5,
        **RUNTIME,
    ),
    "QLinearAdd": qlinear("QLinearAdd", beside_another, **RUNTIME),
    "QLinearMul": qlinear("QLinearMul", beside_another, **RUNTIME),
    "QLinearSigmoid": qlinear("QLinearSigmoid", alone, **RUNTIME),
    "QLinearLeakyRelu": qlinear("QLinearLeakyRelu", alone, alpha=0.3, **RUNTIME),
    "QLinearAveragePool": qlinear("QLinearAveragePool", alone, kernel_shape=[2, 2], **RUNTIME),
    "QLinearGlobalAveragePool": qlinear("QLinearGlobalAveragePool", alone, **RUNTIME),
    "QLinearSoftmax": qlinear("QLinearSoftmax", alone, axis=1, opset=13, **RUNTIME),
    "QLinearConcat": concat,
    "ConvInteger": dynamic("ConvInteger", 4, 3, 3, 3),
    "MatMulInteger": dynamic("MatMulInteger", 6, 6),
    "MatMulIntegerToFloat": to_float,
    "DynamicQuantizeMatMul": lambda g: g.DynamicQuantizeMatMul(
        "x", *weights(g, 6, 4, channels=4), g.weights(4), **RUNTIME
    ),
}


@pytest.mark.parametrize("batch", [2, 3])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_at_its_own_batch_and_at_another(name, batch):
    own, wider = Graph(x=MAPS), Graph(x=(batch, *MAPS[1:]))
    net = layertime.Net(own.save(GRAPHS[name](own)), layertime.TEST, batch=batch)
    x = own.random.standard_normal(net.blobs["x"].shape, np.float32)
    [wanted] = runtime_outputs(wider.save(GRAPHS[name](wider)), {"x": x}).values()
    [got] = net.forward(x=x).values()
    errors = abs(got - wanted)
    assert got.shape == wanted.shape and errors.max() < 1.01 * STEP and np.median(errors) < 1e-5


def test_the_rows_are_what_ran_and_a_note_says_whose_times_they_are_not(cli):
    g = Graph(x=MAPS)
    path = g.save(GRAPHS["QLinearConv"](g))
    assert types_of(layertime.Net(path)) == "Quantize Dequantize Convolution Quantize Dequantize"
    result = cli("time -iterations 1 -format json -model", path).json
    assert (result["net"]["stored_precision"], result["settings"]["precision"]) == ("int8", "fp32")
    assert any("not an int8 runtime's times" in note for note in result["notes"])


def test_the_gradient_is_that_of_pytorchs_fake_quantization():
    torch = pytest.importorskip("torch")
    g, w = Graph(x=(50, 1)), np.float32([[2.3, -0.4]])
    net = layertime.Net(g.save(g.DequantizeLinear(*quantized(g, g.MatMul("x", w)), out="y")))
    x, w = torch.linspace(-3, 2, 50)[:, None], torch.tensor(w, requires_grad=True)
    torch.fake_quantize_per_tensor_affine(x @ w, STEP, 120, 0, 255).sum().backward()
    net.forward(x=x.numpy())
    net.backward(y=np.ones((50, 2)))
    [[ours]] = net.params.values()
    np.testing.assert_allclose(ours.diff, w.grad, 1e-5)


@pytest.mark.parametrize("channels", [(2,), (2, 16)], ids=["by matrix", "by row"])
def test_a_quantized_lstm_differs_only_by_the_rounding_of_its_input_and_state(channels):
    g = Graph(x=(5, 2, 3))
    (w, *w_grid), (r, *r_grid) = (weights(g, 2, size, 16, channels=channels) for size in (3, 4))
    operands = "x", w, r, g.weights(2, 32), *[""] * 4, *w_grid, *r_grid
    settings = {"hidden_size": 4, "direction": "bidirectional"}
    path = g.save(g.DynamicQuantizeLSTM(*operands, out="y", **settings | RUNTIME))
    x = g.random.standard_normal((5, 2, 3), np.float32)
    got = layertime.Net(path).forward(x=x)
    assert list(got) == ["y"]
    np.testing.assert_allclose(got["y"], runtime_outputs(path, {"x": x})["y"], atol=5e-3)
