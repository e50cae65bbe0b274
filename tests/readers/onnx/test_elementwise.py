"""Comparisons, integers, sequences, and old and fused operators, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto

import layertime
from layertime.graph.planner import make_plan
from layertime.options.records import NetOptions
from layertime.readers.loading import load_spec
from tests.helpers import assert_close
from tests.readers.onnx.graphs import Graph, agreeing_net, runtime_outputs, steps_of, types_of

MAPS = (2, 4, 5, 6)
FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
RUNTIME = {"domain": "com.microsoft"}


def peaks(g):
    is_peak = g.Equal("x", g.MaxPool("x", kernel_shape=[3, 3], pads=[1] * 4))
    return g.Mul("x", g.Cast(is_peak, to=FLOAT))


def in_a_range(g):
    inside = g.And(g.Greater("x", -0.5), g.LessOrEqual("x", g.weights(4, 1, 1)))
    return g.Where(g.Xor(g.Not(inside), g.Less("x", -3)), g.Tanh("x"), "x")


def without_nan(g):
    root = g.Sqrt("x")
    return g.Where(g.IsNaN(root), 0, root)


def decibels(g):
    return g.Clip("x", g.Sub(g.ReduceMax("x", keepdims=0), 2), 3)


def fused_conv(activation, *numbers, residual=""):
    settings = {"activation_params": list(numbers)} if numbers else {}
    return lambda g: g.FusedConv(
        *("x", g.weights(4, 4, 3, 3), g.weights(4), residual),
        activation=activation,
        pads=[1] * 4,
        **settings | RUNTIME,
    )


def fused_gemm(g):
    settings = {"activation": "LeakyRelu", "activation_alpha": 0.3, "transB": 1}
    return g.FusedGemm(g.Flatten("x"), g.weights(3, 120), g.weights(3), **settings | RUNTIME)


def gate(g):
    parts = g.SplitToSequence("x", np.int64(2), axis=1)
    return g.Mul(g.SequenceAt(parts, np.int64(0)), g.SequenceAt(g.Identity(parts), np.int64(-1)))


def restacked(g):
    rows = g.SplitToSequence("x", axis=2, keepdims=0)
    first = g.SequenceAt(rows, np.int64(0))
    one, two = (g.SequenceInsert(rows, g.Mul(first, factor)) for factor in (2, 3))
    two = g.SequenceErase(g.SequenceInsert(two, g.Neg(first), np.int64(-2)), np.int64(1))
    return g.Sub(*(g.ConcatFromSequence(each, axis=-1, new_axis=1) for each in (one, two)))


def uneven_parts(g):
    parts = g.SplitToSequence("x", np.int64(4), axis=-1)
    last = g.SequenceAt(parts, g.Sub(g.SequenceLength(parts), np.int64(1)))
    joined = g.SequenceInsert(g.SequenceInsert(g.SequenceEmpty(), last), "x")
    both = g.SequenceConstruct(g.ConcatFromSequence(joined, axis=3), last)
    return g.ConcatFromSequence(both, axis=3)


GRAPHS = {
    "peaks": (17, peaks),
    "in a range": (17, in_a_range),
    "without NaN": (17, without_nan),
    "decibels": (17, decibels),
    "Selu": (17, lambda g: g.Selu("x")),
    "Celu": (17, lambda g: g.Celu("x", alpha=0.7)),
    "LpNormalization": (17, lambda g: g.LpNormalization(g.Relu("x"), axis=1, p=1)),
    "old ThresholdedRelu": (7, lambda g: g.ThresholdedRelu("x", alpha=0.4)),
    "ImageScaler": (7, lambda g: g.ImageScaler("x", scale=0.5, bias=[1.0, -2.1, 3.0, 0.2])),
    "Affine": (7, lambda g: g.Affine("x", alpha=150.0, beta=2.0)),
    "Crop": (7, lambda g: g.Crop("x", border=[1, 2, 3, 0])),
    "Crop to a size": (7, lambda g: g.Crop("x", border=[1, 2, 0, 0], scale=[2, 3])),
    "FusedConv": (11, fused_conv("Relu")),
    "FusedConv, Clip": (11, fused_conv("Clip", -0.5, 6.0)),
    "FusedConv, HardSigmoid": (11, fused_conv("HardSigmoid", 0.1, 0.4)),
    "FusedConv, residual": (11, fused_conv("LeakyRelu", 0.2, residual="x")),
    "FusedGemm": (11, fused_gemm),
    "QuickGelu": (17, lambda g: g.QuickGelu("x", **RUNTIME)),
    "gate": (17, gate),
    "restacked": (17, restacked),
    "uneven parts": (17, uneven_parts),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph(name):
    opset, build = GRAPHS[name]
    g = Graph(opset, x=MAPS)
    agreeing_net(g.save(build(g)))


@pytest.mark.parametrize("name", [name for name in GRAPHS if name != "decibels"])
def test_its_batch_can_change(name):
    opset, build = GRAPHS[name]
    fixed, wider = Graph(opset, x=MAPS), Graph(opset, x=(3, *MAPS[1:]))
    net = layertime.Net(fixed.save(build(fixed)), layertime.TEST, batch=3)
    x = np.random.default_rng(0).standard_normal(net.blobs["x"].shape, np.float32)
    [wanted] = runtime_outputs(wider.save(build(wider)), {"x": x}).values()
    assert_close(*net.forward(x=x).values(), wanted, 2e-5)


def test_a_sequence_as_an_output_is_timed():
    g = Graph(x=MAPS)
    net = layertime.Net(g.save(g.SplitToSequence(g.Relu("x"), np.int64(2), axis=1)))
    assert types_of(net) == "ReLU Slice" and len(net.outputs) == 2


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (
            lambda g: g.SequenceAt(g.SplitToSequence("x"), g.Cast(g.ReduceMax("x"), to=7)),
            "computed",
        ),
        (lambda g: g.SequenceAt(g.SplitToSequence("x"), np.int64(2)), "in a sequence of 2"),
        (lambda g: g.SequenceAt("x", np.int64(0)), "not this operator's"),
        (lambda g: g.Relu(g.SplitToSequence("x")), "Relu on a sequence"),
        (lambda g: g.Crop("x", border=[3, 0, 3, 0]), "does not lie within"),
        (fused_conv("Cube"), "FusedConv with the activation Cube"),
    ],
)
def test_what_cannot_be_spelt_out_is_refused(build, cause):
    g = Graph(x=MAPS)
    with pytest.raises(layertime.InputError, match=cause):
        layertime.Net(g.save(build(g)))


def test_keras_exact_gelu_is_restored():
    torch = pytest.importorskip("torch")
    g = Graph(x=MAPS)
    net = layertime.Net(
        g.save(g.Mul(g.Mul("x", 0.5), g.Erfc(g.Mul(g.Neg("x"), 0.5**0.5)), out="y"))
    )
    x = 3 * torch.randn(MAPS)
    assert types_of(net) == "GELU"
    assert_close(net.forward(x=x.numpy())["y"], torch.nn.functional.gelu(x).numpy())


def test_gradients_go_where_pytorchs_go():
    torch = pytest.importorskip("torch")
    g = Graph(x=(3, 4))
    w = g.random.uniform(-2, 2, (4, 4)).astype(np.float32)
    h, judge = g.MatMul("x", w), g.MatMul("x", g.weights(4, 4))
    chosen = g.Where(g.Greater(judge, 0), g.Sin(h), g.Add(g.Floor(h), g.Mod(h, 0.7, fmod=1)))
    net = layertime.Net(g.save(g.Mul(chosen, g.Cast(g.Cast(h, to=INT64), to=FLOAT), out="y")))
    x, dy, w = torch.randn(3, 4), torch.randn(3, 4), torch.tensor(w, requires_grad=True)
    net.forward(x=x.numpy())
    net.backward(y=dy.numpy())
    h, is_chosen = x @ w, torch.tensor(net.blobs[judge].data > 0)
    (torch.where(is_chosen, h.sin(), h.floor() + h.fmod(0.7)) * h.long()).backward(dy)
    assert_close(next(iter(net.params.values()))[0].diff, w.grad.numpy())
    idle = [step.type for step in steps_of(net) if step.bottoms and not step.runs_backward]
    assert idle == ["InnerProduct", "Greater", "Cast"]


def through(type):
    return lambda g: g.Cast("n", to=type)


def in_bytes(op):
    def build(g):
        return getattr(g, op)(g.Cast("n", to=TensorProto.UINT8), g.exactly(np.uint8(200)))

    return build


INTEGERS = {
    "Div": lambda g: g.Div("n", np.int64(-41)),
    "Mod": lambda g: g.Mod("n", np.int64(-41)),
    "fmod": lambda g: g.Mod("n", np.int64(41), fmod=1),
    "a row from a place": lambda g: g.Floor(g.Div(g.Cast("n", to=FLOAT), 41)),
    "the same by Cast": lambda g: g.Cast(g.Add(g.Div(g.Cast("n", to=FLOAT), 41), 1), to=INT64),
    "an open Clip": lambda g: g.Clip("n", np.int64(-5), np.int64(2**63 - 1)),
    **{name: through(getattr(TensorProto, name)) for name in ("INT8", "UINT8", "UINT16", "BOOL")},
    **{f"{op} of bytes": in_bytes(op) for op in ("Add", "Sub", "Mul")},
}


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_are_exact(name):
    g, n = Graph(n=(1, 2000)), np.r_[-500:500, 41 * np.arange(399_000, 400_000)][None]
    g.types["n"] = INT64
    path = g.save(g.Cast(INTEGERS[name](g), to=FLOAT, out="y"))
    got = layertime.Net(path).forward(n=n)["y"]
    np.testing.assert_array_equal(got, runtime_outputs(path, {"n": n})["y"])


@pytest.mark.parametrize(
    "build",
    [
        lambda g: g.Mul("n", np.int64(1_000_003)),
        lambda g: g.Concat("n", [2**24 + 1], axis=0),
        lambda g: g.ReduceMean("n"),
        lambda g: g.Resize("n", "", np.float32([2]), mode="linear"),
    ],
)
def test_or_are_refused(build):
    g = Graph(element=FLOAT, n=(4,))
    g.types["n"] = INT64
    with pytest.raises(layertime.InputError, match=r"unsupported: \w+ on integers"):
        layertime.Net(g.save(build(g)))


def test_an_integer_that_floats_would_round_is_not_taken():
    g = Graph(n=(1,))
    g.types["n"] = INT64
    with pytest.raises(layertime.InputError, match="would round"):
        layertime.Net(g.save(g.Neg("n"))).forward(n=np.array([2**24 + 1]))


@pytest.mark.parametrize(("width", "precision"), [(8, "fp16"), (80, "fp32")])
def test_a_half_precision_file_with_large_integers_runs_in_single(width, precision):
    g = Graph(element=TensorProto.FLOAT16, x=(2, 3))
    path = g.save(g.Mul(g.Cast(g.MatMul("x", g.weights(3, 3)), to=INT64), np.int64(width)))
    assert make_plan(load_spec(path), NetOptions()).spec.precision_on("gpu") == precision


def synthetic(name, type):
    g = Graph(**{name: (3, 101)})
    g.types[name] = type
    path = g.save(g.Tanh(g.Cast(name, to=FLOAT)))
    return layertime.Net(path).blobs[name].data


@pytest.mark.parametrize(
    ("name", "type"), [("attention_mask", INT64), ("Mask", FLOAT), ("padding", BOOL)]
)
def test_a_synthetic_mask_leaves_something_whichever_value_hides(name, type):
    assert all(set(row) == {0, 1} for row in synthetic(name, type))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_synthetic_bytes(dtype):
    values = synthetic("image", getattr(TensorProto, dtype.__name__.upper()))
    assert (values.astype(dtype) == values).all() and np.ptp(values) > 200


def test_a_stored_mask_stays_when_the_weights_are_absent(tmp_path):
    g = Graph(x=(6, 6))
    is_hidden = g.exactly(np.triu(np.ones((6, 6), bool), 1))
    y = g.Softmax(g.Where(is_hidden, -np.inf, g.MatMul("x", g.weights(6, 6))), out="y")
    path = g.save(y, save_as_external_data=True, location="w.data", size_threshold=120)
    (tmp_path / "w.data").unlink()
    assert layertime.Net(path).forward()["y"][0].tolist() == [1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("type", "built_in"), [("Round", np.rint), ("Cast", np.trunc)])
def test_a_plug_in_of_the_same_name_wins_only_in_a_prototxt(type, built_in, plugins, write):
    layertime.register_layer(type, lambda x: x + 10)
    text = f'input: "x" input_shape {{ dim: 2 }} layer {{ type: "{type}" bottom: "x" top: "y" }}'
    x, g = np.float32([0.7, -1.2]), Graph(x=(2,))
    assert_close(layertime.Net(write(text)).forward(x=x)["y"], x + 10)
    y = g.Round("x", out="y") if type == "Round" else g.Cast("x", to=INT64, out="y")
    assert_close(layertime.Net(g.save(y)).forward(x=x)["y"], built_in(x))
