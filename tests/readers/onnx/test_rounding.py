"""Where a last digit becomes a whole step, layers round just as ONNX Runtime's nodes do."""

import numpy as np
import pytest
from onnx import TensorProto

import layertime
from tests.readers.onnx.graphs import Graph, runtime_outputs, types_of

FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
X = np.arange(1, 4101, dtype=np.float32)[None]


def by_41(g):
    return g.Div("x", 41)


def hard_swish(g, x):
    return g.Div(g.Mul(x, g.Clip(g.Add(x, 3), 0, 6)), 6)


ARITHMETIC = {
    "times a blob": lambda g: g.Mul(by_41(g), "ones"),
    "times a number": lambda g: g.Mul(by_41(g), 3),
    "two factors": lambda g: g.Mul(g.Mul("x", 0.7), 10 / 7),
    "a shift and a factor": lambda g: g.Mul(g.Add("x", 3), 0.7),
    "a number over it": lambda g: g.Div(4100 * 41, "x"),
    "a root": lambda g: g.Sqrt(by_41(g)),
    "moved": lambda g: g.Max(g.Slice(g.Abs(by_41(g)), [-1], [-9999], [1], [-1]), "ones"),
    "summed": lambda g: g.MatMul(g.Reshape(by_41(g), [-1, 1]), np.ones((1, 2))),
    "a hard sigmoid": lambda g: g.Mul(g.Div(g.Clip(g.Add("x", 3), 0, 82), 82), 82),
    "a mean": lambda g: g.ReduceMean(g.Expand("x", [41, 4100]), axes=[0]),
    "a pooled mean": lambda g: g.GlobalAveragePool(
        g.Expand(g.Reshape("x", [1, -1, 1, 1]), [1, 1, 41, 1])
    ),
    "a window's mean": lambda g: g.AveragePool(
        g.Expand(g.Reshape("x", [1, 1, -1, 1]), [1, 1, 1, 41]), kernel_shape=[1, 41]
    ),
}
STEPS = {
    "Ceil": lambda g: g.Ceil(g.Neg(by_41(g))),
    "Round": lambda g: g.Round(g.Mul(by_41(g), 1.5)),
    "Cast": lambda g: g.Cast(g.Mul(by_41(g), "ones"), to=INT64),
    "Sign": lambda g: g.Sign(g.Sub(by_41(g), 1)),
    "Less": lambda g: g.Less(by_41(g), 1),
    "GreaterOrEqual": lambda g: g.GreaterOrEqual(by_41(g), "ones"),
    "ArgMax": lambda g: g.ArgMax(g.Concat(by_41(g), "ones", axis=0)),
    "Quantize": lambda g: g.QuantizeLinear(g.Mul(by_41(g), 3), 2),
    **{f"Floor, {name}": lambda g, f=f: g.Floor(f(g)) for name, f in ARITHMETIC.items()},
}


@pytest.mark.parametrize("name", STEPS)
def test_exact_multiples_land_on_the_runtimes_step(name):
    g, feeds = Graph(x=X.shape, ones=X.shape), {"x": X, "ones": np.ones_like(X)}
    path = g.save(g.Cast(STEPS[name](g), to=FLOAT, out="y"))
    got = layertime.Net(path, layertime.TEST).forward(**feeds)["y"]
    np.testing.assert_array_equal(got, runtime_outputs(path, feeds)["y"])


def test_layers_before_trained_weights_stay_whole():
    g = Graph(x=(2, 3))
    y = g.MatMul(g.Mul(g.Div(hard_swish(g, "x"), 3), 5), g.weights(3, 3))
    assert types_of(layertime.Net(g.save(g.Floor(y)))) == "HardSwish Power InnerProduct Floor"


ODD = np.int64(2**24 + 1)
TOO_LARGE = {
    "Pad": lambda g: g.Pad("n", [1, 1], ODD),
    "a Pad that grows": lambda g: g.Add(g.Pad("n", [1, 1], ODD - 1), np.int64(1)),
    "Clip from below": lambda g: g.Clip("n", ODD),
    "Clip from above": lambda g: g.Clip("n", "", ODD),
    "Max": lambda g: g.Max("n", ODD),
    "a Min that grows": lambda g: g.Sub(g.Min("n", 1 - ODD), np.int64(1)),
    "Equal": lambda g: g.Equal("n", ODD),
    "Less": lambda g: g.Less("n", ODD),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_an_integer_constant_that_floats_would_round_is_refused(name):
    g = Graph(n=(4,))
    g.types["n"] = INT64
    with pytest.raises(layertime.InputError, match=r"model\.onnx.*unsupported: .*round.*Keep"):
        layertime.Net(g.save(TOO_LARGE[name](g)))


@pytest.mark.parametrize(
    "build",
    [
        lambda g: g.Pad("n", [1, 1], g.exactly(np.int32(2**24 - 1))),
        lambda g: g.Clip("n", g.exactly(np.int32(0)), g.exactly(np.int32(2**31 - 1))),
        lambda g: g.Less("n", g.exactly(np.int32(2**30))),
    ],
)
def test_large_constants_that_do_no_harm_are_taken(build):
    g, feeds = Graph(n=(3,)), {"n": np.int32([-5, 7, 2**30])}
    g.types["n"] = INT32
    path = g.save(g.Cast(build(g), to=FLOAT, out="y"))
    got = layertime.Net(path).forward(**feeds)["y"]
    np.testing.assert_array_equal(got, runtime_outputs(path, feeds)["y"])
