"""Every command on an ONNX model, the phases, and `convert`."""

import numpy as np
import pytest

import layertime
from tests.helpers import assert_close, inputs, layer
from tests.readers.onnx.graphs import Graph, random_feeds, small_cnn
from tests.readers.onnx.taken_apart import CASES


@pytest.mark.parametrize(
    "command",
    [
        "time",
        "time -inference -precision fp64",
        "compare",
        "explain",
        "explain -layer conv",
        "sweep -over batch=1,3",
        "sweep -over width=1,2",
    ],
)
def test_a_command_runs(command, cli):
    done = cli(f"{command} -iterations 1 -model", small_cnn().save())
    assert done.status == 0 and done.out and "warning: model.onnx" not in done.err
    assert ("at width 2 its weights do not fit" in done.err) == ("width" in command)


def test_work_is_counted_by_hand_and_backward_runs(cli):
    line = "time -backward full -iterations 1 -batch 2 -format json -model"
    result = cli(line, small_cnn().save()).json
    rows = {row["name"]: row for row in result["layers"]}
    assert rows["conv"]["forward"]["flops"] == 2 * (2 * 4 * 7 * 7) * (3 * 3 * 3)
    assert all(rows[name]["backward"]["samples_ms"] for name in ("conv", "act", "fc"))


def test_gradients_match_finite_differences():
    net = layertime.Net(small_cnn((2, 3, 8, 8)).save(), precision="fp64")
    net.forward(**random_feeds(net))
    net.backward(y=np.ones((2, 5)))
    w, sums = net.params["conv"][0], []
    for step in (1e-6, -2e-6):
        w.data[1, 2, 0, 1] += step
        sums.append(net.forward()["y"].sum())
    assert (sums[0] - sums[1]) / 2e-6 == pytest.approx(w.diff[1, 2, 0, 1], rel=1e-5)


def normalized(bias_name=None):
    g = Graph(x=(8, 2, 3, 3))
    y = g.Conv("x", g.weights(2, 2, 1, 1), g.weights(2, name=bias_name))
    g.BatchNormalization(y, np.full(2, 3.0), np.full(2, 7.0), g.weights(2), np.ones(2), out="y")
    return g.save()


def test_training_uses_the_batchs_statistics():
    y = layertime.Net(normalized(), layertime.TRAIN).forward()["y"]
    assert_close([y.mean((0, 2, 3)), y.std((0, 2, 3))], [[7, 7], [3, 3]], 1e-3)


def test_training_says_when_batch_norm_may_have_been_folded_away(cli):
    def says_so(path, flags="-backward full"):
        return "understate training" in cli(f"inspect {flags} -model", path).err

    assert says_so(small_cnn().save()) and not says_so("model.onnx", "-phase TEST")
    assert says_so(normalized("onnx::Conv_12")) and not says_so(normalized())


def test_converted_models_have_the_same_layers(cli, subtests):
    for types, _, spell in CASES:
        with subtests.test(types):
            g = Graph(x=(2, 4, 6, 5))
            assert cli("convert -output net.prototxt -model", g.save(spell(g))).status == 0
            direct, converted = (
                cli("inspect -phase TRAIN -format json -model", path)
                for path in ("model.onnx", "net.prototxt")
            )
            assert direct.json["layers"] == converted.json["layers"] and not converted.err


def test_convert_writes_what_a_person_would(cli):
    text = cli("convert -model", small_cnn().save()).out
    assert "  convolution_param { num_output: 4 kernel_size: 3 pad_end: 1 }\n" in text
    assert 'name: "act"\n  type: "Swish"\n  bottom: "v0_0"\n  top: "v2_0"\n}\n' in text
    assert "  pooling_param { pool: AVE global_pooling: true }\n" in text


def test_convert_keeps_small_constants_and_long_lists(cli):
    g = Graph(x=(2, 3, 40))
    y = g.Gather(g.Sub("x", np.array([[0.1], [0.2], [0.3]])), list(range(39, 0, -1)), axis=2)
    cli("convert -output net.prototxt -model", g.save(g.Min(y, 1.5, out="y")))
    nets = [layertime.Net(path) for path in ("model.onnx", "net.prototxt")]
    assert_close(*(net.forward(**random_feeds(net))["y"] for net in nets), 0)


def test_convert_modernises_a_prototxt_and_loses_no_field(cli, write):
    write('input: "x" input_dim: [1, 1, 2, 2] layers { type: RELU bottom: "x" top: "y" }')
    text = cli("convert -model net.prototxt").out
    assert 'type: "Input"' in text and 'type: "ReLU"' in text and "layers" not in text
    write(layer("Data", "", "x", "data_param { backend: LMDB } odd_param { size: -2 }"))
    text = cli("convert -model net.prototxt").out
    assert "data_param { backend: LMDB }" in text and "odd_param { size: -2 }" in text


def test_convert_writes_the_shapes_that_flags_give(cli, write):
    write(layer("Data", "", "x", "include { phase: TRAIN }") + layer("ReLU", "x", "y"))
    done = cli("convert -model net.prototxt -shape x=1,5 -batch 9 -output new.prototxt")
    assert done.status == 0 and layertime.Net("new.prototxt").blobs["y"].shape == (9, 5)
    assert cli("convert -model net.prototxt -output net.prototxt").status == 2


def test_a_constant_holds_its_values_through_in_place_layers(make_net):
    text = (
        inputs(x=(1, 2))
        + layer("Constant", "", "c", "constant_param { shape { dim: 2 } value: [3, 4] }")
        + layer("Power", "c", "c", "power_param { scale: 2 }", name="twice")
        + layer("Add", "x c", "y")
    )
    net = make_net(text)
    assert [net.forward(x=[[1, 1]])["y"].tolist() for _ in range(2)] == [[[7, 9]]] * 2
    assert not net.params and net.inputs == ["x"]
    with pytest.raises(layertime.InputError, match="value is given 2 times for the shape 3"):
        make_net(text.replace("dim: 2 }", "dim: 3 }"))


def test_a_mask_of_minus_infinity_is_no_cause_for_a_warning(cli):
    for mask, warns in (([0, -np.inf], False), ([-np.inf, -np.inf], True)):
        g = Graph(x=(2, 2))
        done = cli("time -iterations 1 -model", g.save(g.Softmax(g.Add("x", np.array(mask)))))
        assert ("not finite" in done.err) == warns
