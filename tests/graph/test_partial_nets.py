"""What -skip-unsupported keeps of a net, and what it says about the rest."""

import pytest

from layertime import InputError
from layertime.errors import Kind
from layertime.graph import connecting
from tests.helpers import FORCE, assert_close, conv, dense, inputs, layer, plan_of
from tests.layers.cases import MAPS, one

X = inputs(x=MAPS)
HALVE = "num_output: 4 kernel_size: 1 stride: 2"


def partial(text, **options):
    return plan_of(text, skip_unsupported=True, **options)


def names(plan):
    return [step.name for step in plan.steps if step.type not in ("Input", "Split")]


@pytest.mark.parametrize("top", ["a", "active"], ids=["in place", "to a new blob"])
def test_an_unknown_activation_keeps_its_shape_anywhere(top):
    text = X + conv("x", "a") + layer("Mystery", "a", top, name="m") + conv(top, "b")
    plan = partial(text + layer("Mystery", "b", "c") + conv("c", "d"))
    assert names(plan) == ["a", "b", "d"] and plan.skipped == ["m", "c"]
    assert plan.blobs[top].shape == MAPS
    [note] = plan.notes
    assert note.kind is Kind.ASSUMPTION and "keep its shape (in m and c)" in note.cause


def test_gradients_flow_past_a_bridge(make_net):
    def gradient(middle, read):
        text = inputs(x=(3, 5), label=(3,)) + dense("x", "a") + middle + dense(read, "b")
        net = make_net(text + layer("SoftmaxWithLoss", "b label", "loss"), skip_unsupported=True)
        net.forward()
        net.backward()
        return net.params["a"][0].diff

    direct = gradient("", "a")
    assert direct.any()
    assert_close(gradient(layer("Mystery", "a", "m"), "m"), direct)


def test_a_layer_after_a_bridge_still_works_in_place():
    text = X + conv("x", "a") + layer("Mystery", "a", "m") + layer("ReLU", "m", "m", name="r")
    assert partial(text).steps[-1].overwrites_bottom


def test_a_bridge_may_follow_an_input_that_is_guessed():
    data = layer("Data", "", "x", "transform_param { crop_size: 9 } data_param { batch_size: 2 }")
    plan = partial(data + layer("Augment", "x", "m") + conv("m", "y"))
    assert plan.blobs["y"].shape == (2, 4, 9, 9)


def test_nothing_is_assumed_of_a_last_layer():
    plan = partial(X + conv("x", "a") + layer("Mystery", "a", "m"))
    assert plan.skipped == ["m"] and plan.notes == [] and "m" not in plan.blobs


def test_only_the_bridges_that_may_be_at_fault_are_taken_away():
    text = X + conv("x", "a") + layer("Active", "a", "b") + conv("b", "c") + conv("c", "d", HALVE)
    text += layer("Enlarge", "d", "e") + conv("e", "f") + layer("Active", "f", "g")
    text += layer("Active", "g", "g", name="in_place") + layer("Eltwise", "g c", "sum")
    plan = partial(text)
    assert names(plan) == ["a", "c", "d"]
    assert [warning.layer for warning in plan.warnings[1:]] == ["e", "g"]
    assert "layer sum fails" in plan.warnings[1].cause and "-shape e=" in plan.warnings[1].remedy
    assert names(partial(text, shape={"e": MAPS})) == ["a", "c", "d", "f", "sum"]


def test_a_label_that_does_not_fit_blames_only_the_nearest_bridge():
    text = inputs(x=MAPS, label=(2, 1, 10, 12)) + layer("Active", "x", "a") + conv("a", "b")
    text += layer("Enlarge", "b", "c") + layer("SoftmaxWithLoss", "c label", "loss")
    assert names(partial(text)) == ["b"]


def test_an_in_place_bridge_is_taken_away_if_there_is_no_other():
    text = X + conv("x", "a") + layer("Pad", "a", "a", name="pad")
    assert names(partial(text + conv("a", "b", "num_output: 1 kernel_size: 9"))) == ["a"]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ("convolution_param { num_output: 7 kernel_size: 3 }", "-shape m=2,7,3,4"),
        ("pooling_param { global_pooling: true }", "-shape m=2,4,1,1"),
        ("lstm_param { num_output: 128 }", "give m a -shape"),
        ("resample_param { width: 64 height: 64 }", "give m a -shape"),
        ("shuffle_param { upscale_factor: 2 }", "give m a -shape"),
        ("my_pool_param { kernel_size: 2 stride: 2 }", "give m a -shape"),
    ],
)
def test_a_layer_whose_settings_change_the_shape_is_no_bridge(settings, advice):
    plan = partial(X + conv("x", "a") + layer("Mystery", "a", "m", settings) + dense("m", "y"))
    assert names(plan) == ["a"] and advice in plan.warnings[-1].remedy


def test_settings_that_keep_the_shape_are_no_objection():
    settings = f"my_param {{ stride: 1 height: {MAPS[2]} width: {MAPS[3]} }}"
    assert names(partial(X + layer("Mystery", "x", "m", settings) + dense("m", "y"))) == ["y"]


ACTIVE = X + conv("x", "a") + layer("Active", "a", "a", name="active") + conv("a", "b")


def test_a_bridge_is_not_blamed_for_the_batch():
    text = ACTIVE + layer("Reshape", "b", "flat", "reshape_param { shape { dim: [2, 120] } }")
    assert names(partial(text)) == ["a", "b", "flat"]
    with pytest.raises(InputError, match="This is with -batch 4"):
        partial(text, batch=4)


def test_a_bridge_is_not_blamed_for_a_missing_setting():
    with pytest.raises(InputError, match=r"(?s)kernel_size is missing.*window is ignored"):
        partial(ACTIVE + conv("b", "c", "num_output: 4 window: 3"))


def test_a_bridge_is_taken_away_if_it_spoils_a_shared_parameter():
    def sharing(bottom, top):
        own = 'param { name: "w" } convolution_param { num_output: 2 kernel_size: 1 }'
        return layer("Convolution", bottom, top, own)

    text = X + sharing("x", "a") + layer("Widen", "a", "m") + sharing("m", "b")
    plan = partial(text)
    assert names(plan) == ["a"] and "shared parameter w" in plan.warnings[-1].cause


def test_a_sweep_refuses_to_compare_different_parts_of_a_net(cli, write):
    fixed = layer("Reshape", "m", "flat", "reshape_param { shape { dim: [2, 120] } }")
    text = X + conv("x", "a") + layer("Mystery", "a", "m") + fixed + dense("flat", "y")
    done = cli("sweep -over width=1,2 -skip-unsupported -iterations 1 -model", write(text))
    assert done.status == 2 and "only one leaves out flat and y" in done.err


def test_another_forks_layer_of_a_known_name_can_be_skipped():
    text = X + conv("x", "a") + layer("L1Loss", "a x x", "loss")
    with pytest.raises(InputError, match="takes at most 2 bottoms"):
        plan_of(text)
    plan = partial(text)
    assert plan.skipped == ["loss"] and "at most 2 bottoms" in plan.warnings[0].cause


def test_many_bad_bridges_take_two_passes(monkeypatch):
    passes, wiring = [], connecting.Wiring
    monkeypatch.setattr(connecting, "Wiring", lambda *a, **k: passes.append(1) or wiring(*a, **k))
    branches = (
        layer("Enlarge", "a", f"m{i}") + conv(f"m{i}", f"y{i}", "num_output: 1 kernel_size: 9")
        for i in range(50)
    )
    assert names(partial(X + conv("x", "a") + "".join(branches))) == ["a"]
    assert len(passes) == 2


LITTLE = (
    layer("Data", "", "x", "transform_param { crop_size: 9 } data_param { batch_size: 2 }")
    + conv("x", "a")
    + layer("Proposal", "a x", "b", "colour: 3")
    + conv("b", "c")
    + conv("c", "d")
)


@pytest.mark.parametrize("command", ["inspect", "time -iterations 1"])
def test_that_little_remains_is_said_first(cli, write, command):
    done = cli(f"{command} -skip-unsupported -model", write(LITTLE))
    assert "only 1 of 4 layers" in done.err.splitlines()[0]
    assert "(partial net)" in done.out.splitlines()[0]
    assert done.out.splitlines()[1] == "  left out  3 layers: b, c and d"
    assert "leave out 3 of 4 layers" in partial(LITTLE).warnings[0].cause


def test_inspect_opens_with_what_remains(cli, write):
    assert cli("inspect -skip-unsupported -model", write(LITTLE)).out.startswith("Only 1 of 4")
    most = write(FORCE + one("ReLU") + conv("y", "a") + layer("Mystery", "a", "m"))
    done = cli("inspect -skip-unsupported -model", most)
    assert done.out.startswith("net (partial net)") and not done.err


def test_a_forks_layer_with_one_of_our_names_is_bridged_and_converted_as_it_is(cli, write):
    fork = layer("LayerNorm", "a", "b", "layer_norm_param { across_spatial: true }")
    text = inputs(x=(1, 3, 4, 4)) + conv("x", "a") + fork + conv("b", "c")
    assert plan_of(text, skip_unsupported=True).skipped == ["b"]
    assert "across_spatial: true" in cli("convert -model", write(text)).out
