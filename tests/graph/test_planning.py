import pytest

from layertime import InputError
from layertime.graph.planner import make_plan
from layertime.options.records import NetOptions
from layertime.readers.loading import load_spec
from tests.helpers import FORCE, SMALL_CAFFENET, conv, dense, inputs, layer, plan_of
from tests.layers.cases import MAPS, one

X = inputs(x=MAPS)


def gradients(plan):
    """For each layer whose backward runs: d for a data gradient, w for the weights'."""
    marks = {s.name: "d" * s.wanted.data + "w" * s.wanted.weights for s in plan.steps}
    return {name: mark for name, mark in marks.items() if mark}


@pytest.mark.parametrize(
    ("name", "parameters", "macs"),
    [
        ("caffenet", 60_965_224, 724_406_816),
        ("lenet", 431_080, 2_293_000),
        ("vgg16", 138_357_544, 15_470_264_320),
    ],
)
def test_bundled_nets_have_their_published_sizes(name, parameters, macs):
    plan = make_plan(load_spec(name), NetOptions())
    assert plan.elements()["parameters"] == parameters
    assert sum(step.layer.macs for step in plan.steps) == macs * plan.batch


def test_backward_modes_on_a_deploy_net():
    weighted = {"conv1": "w", "conv2": "dw", "fc3": "dw", "fc4": "dw"}
    others = dict.fromkeys(["relu1", "pool1", "norm1", "relu2", "drop3", "prob"], "d")
    assert gradients(plan_of(SMALL_CAFFENET)) == weighted | others
    as_caffe = dict.fromkeys(weighted, "w") | {"norm1": "d", "prob": "d"}
    assert gradients(plan_of(SMALL_CAFFENET, backward="caffe")) == as_caffe
    assert gradients(plan_of(SMALL_CAFFENET, backward="none")) == {}
    assert gradients(plan_of(FORCE + SMALL_CAFFENET, backward="caffe")) == weighted | others | {
        "conv1": "dw"
    }


def test_with_a_loss_only_what_leads_to_it_learns():
    frozen = dense("x", "frozen", more="param { lr_mult: 0 } param { lr_mult: 0 }")
    text = inputs(x=(2, 3), label=(2,)) + frozen + dense("frozen", "a") + dense("a", "aside")
    text += layer("SoftmaxWithLoss", "a label", "")
    assert gradients(plan_of(text)) == {"a": "w", "a_a_0_split": "d", "SoftmaxWithLoss": "d"}


def test_an_output_without_a_gradient_still_trains_what_feeds_it():
    assert gradients(plan_of(X + dense("x", "a") + layer("ArgMax", "a", "y"))) == {"a": "w"}


def test_backward_flops_count_the_products_that_run():
    first, second = plan_of(X + conv("x", "a") + conv("a", "b")).steps[1:]
    flops = 2 * 2 * 30 * 4 * 36
    assert [step.forward_work().flops for step in (first, second)] == [flops, flops]
    assert [step.backward_work().flops for step in (first, second)] == [flops, 2 * flops]


def test_in_place_layers_share_an_array_unless_backward_needs_it():
    text = (
        X
        + conv("x", "a")
        + "".join(layer(kind, "a", "a", name=kind) for kind in ("BatchNorm", "Scale", "ReLU"))
    )

    def arrays(**settings):
        slots = [step.tops[0].data for step in plan_of(text, **settings).steps[1:]]
        return [slots.index(slot) for slot in slots]

    assert arrays() == [0, 0, 2, 2]
    assert arrays(backward="none") == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, ["train", "not_b"]),
        ({"phase": "TEST"}, ["not_b"]),
        ({"stage": ["a", "b"]}, ["train", "ab"]),
        ({"stage": ["a"], "level": 2}, ["train", "not_b", "level"]),
    ],
)
def test_rules(settings, kept):
    rules = {
        "train": "exclude { phase: TEST }",
        "ab": 'include { stage: "a" stage: "b" }',
        "not_b": 'include { not_stage: "b" }',
        "level": "include { min_level: 1 max_level: 2 }",
    }
    plan = plan_of(
        X + "".join(layer("ReLU", "x", name, rule) for name, rule in rules.items()), **settings
    )
    assert [step.name for step in plan.steps if step.type == "ReLU"] == kept


def test_batch_moves_the_inputs_that_share_the_first_axis():
    text = inputs(x=(8, 3), label=(8,), info=(1, 3)) + layer("Silence", "x label info", "")
    assert [edge.shape for edge in plan_of(text, batch=2).inputs] == [(2, 3), (2,), (1, 3)]
    assert [e.shape for e in plan_of(text, batch=2, shape={"x": (8, 5, 5)}).inputs] == [
        (2, 5, 5),
        (2,),
        (1, 3),
    ]


def test_width_scales_hidden_layers_and_keeps_groups_whole():
    plan = plan_of(SMALL_CAFFENET, width=0.4)
    assert [plan.blobs[name].shape[1] for name in ("conv1", "conv2", "fc3", "fc4")] == [
        4,
        4,
        12,
        10,
    ]
    mobile = make_plan(load_spec("mobilenet_v1"), NetOptions(width=0.5))
    assert mobile.blobs["conv14_dw"].shape[1] == 512 and mobile.blobs["fc"].shape[1] == 1000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (X + conv("xx", "y"), "layer y: no earlier layer has a top named xx"),
        (X + conv("x", "y", "num_output: 1 kernel_size: 9"), "9×9 kernel is larger than its input"),
        (
            X + conv("x", "y", "num_output: 6 kernel_size: 1 group: 3"),
            "4 input channels do not divide into 3 groups",
        ),
        (X + conv("x", "y", "num_output: 4 kernel_size: 1 stride: 0"), "stride is 0"),
        (
            X + conv("x", "y", "num_output: 4 kernel_size: 1 stride: -1"),
            "stride must be a whole number from 0",
        ),
        (X + conv("x", "y", "num_output: 4 kernel_size: 1 group: 0"), "group is 0"),
        (
            X + conv("x", "y", "num_output: 4 kernel_size: 1 pad: 2000000000"),
            "too large for any machine",
        ),
        (X + conv("x", "y", "kernel_size: 1"), "num_output is missing"),
        (one("Pooling", "pooling_param { kernel_size: 8 }"), "kernel is larger than its input"),
        (one("Eltwise", a=(2, 3), b=(2, 4)), r"bottom b \(2×4\) must be 2×3"),
        (one("Eltwise"), "takes at least 2 bottoms, but has 1"),
        (one("ReLU", x=(2, 0)), "Every size must be at least 1"),
        (X + layer("ReLU", "x", "y") + layer("TanH", "x", "y"), "already a top named y"),
        (
            X
            + dense("x", "a", 2, 'param { name: "w" }')
            + dense("x", "b", 3, 'param { name: "w" }'),
            "shared parameter w",
        ),
        (
            layer("Data", "", "x", 'include { stage: "train" }') + layer("ReLU", "x", "y"),
            "try -stage train",
        ),
    ],
)
def test_errors_give_place_and_cause(text, message):
    with pytest.raises(InputError, match=rf"^net\.prototxt:\d+:\d+:.*{message}"):
        plan_of(text)


def test_a_batch_that_does_not_connect_is_refused_with_the_cause():
    text = one("Reshape", "reshape_param { shape { dim: [2, 120] } }")
    with pytest.raises(InputError, match=r"(?s)cannot take the shape 2×120.*with -batch 3"):
        plan_of(text, batch=3)


UNKNOWN = (
    X
    + conv("x", "a")
    + layer("Convolutoin", "a", "b")
    + layer("ReLU", "b", "c")
    + layer("Python", "a", "d")
)


def test_unknown_layers_are_listed_together():
    message = (
        r"(?s)Convolutoin, in b \(line 3\). Did you mean Convolution.*Python, in d \(line "
        r"5\).*-skip-unsupported"
    )
    with pytest.raises(InputError, match=message):
        plan_of(UNKNOWN)


def test_skipping_leaves_out_what_needs_an_unknown_layer():
    text = UNKNOWN.replace("top: ['b']", "top: ['b', 'mask']")
    plan = plan_of(text, skip_unsupported=True)
    assert plan.skipped == ["b", "c", "d"] and gradients(plan) == {"a": "w"}
    assert plan_of(text, skip_unsupported=True, shape={"b": (2, 7)}).blobs["c"].shape == (2, 7)


def test_an_unknown_first_layer_is_bridged_if_nothing_else_could_run():
    plan = plan_of(X + layer("Mystery", "x", "f") + conv("f", "y"), skip_unsupported=True)
    assert plan.skipped == ["f"] and plan.blobs["y"].shape == MAPS
    assert "assuming f is 2×4×5×6" in plan.notes[0].cause
    with pytest.raises(InputError, match="Pass -shape f=N,C,H,W"):
        plan_of(X + layer("Mystery", "x", "f g") + conv("f", "y"), skip_unsupported=True)


def test_an_input_without_a_shape_may_repeat_an_input_layer():
    assert plan_of('input: "x"' + X + conv("x", "y")).blobs["x"].shape == MAPS


def test_width_keeps_a_group_norms_groups_whole():
    text = inputs(x=(1, 3, 4, 4)) + conv("x", "a", "num_output: 12 kernel_size: 1")
    text += layer("GroupNorm", "a", "b", "group_norm_param { group: 4 }") + conv("b", "c")
    assert plan_of(text, width=0.6).blobs["b"].shape[1] == 8


@pytest.mark.parametrize("between", ["Flatten", "Split"])
def test_an_in_place_layer_changes_only_the_blob_that_it_names(make_net, between):
    text = inputs(x=(1, 2)) + layer("Power", "x", "a") + layer(between, "a", "b")
    net = make_net(text + layer("ReLU", "b", "b", name="relu"))
    assert net.forward(x=[[-1, 2]])["b"].tolist() == [[0, 2]]
    assert net.blobs["a"].data.tolist() == [[-1, 2]]
