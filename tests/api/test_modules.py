"""Every function takes a PyTorch module with its example."""

import pytest

import layertime
from tests.helpers import inputs, layer
from tests.readers.pytorch_peer import Model, conv, images, nn, torch

ONCE = {"iterations": 1, "warmup": 0, "threads": 1}
X = images()
CAPTURES = {}


def small():
    return nn.Sequential(nn.Sequential(conv(4, 3), nn.BatchNorm2d(3)), nn.Dropout(), conv(3, 2))


@pytest.fixture(autouse=True)
def shared_captures(monkeypatch):
    """A capture is slow, and the weights' values do not matter here."""
    from layertime.readers.pytorch import reader

    def capture(module, example, shapes, real=reader.capture):
        key = repr(module), *(part.training for part in module.modules()), *shapes.items()
        if key not in CAPTURES:
            CAPTURES[key] = real(module, example, shapes)
        return CAPTURES[key]

    monkeypatch.setattr(reader, "capture", capture)


def mode_of(run):
    """Whether it was captured in train(), and whether backward ran."""
    assert (run.settings.phase == "TRAIN") == any(x.type == "Dropout" for x in run.layers)
    return run.settings.phase, any(x.backward for x in run.layers)


@pytest.mark.parametrize(
    ("trains", "flags", "of_module", "of_net"),
    [
        (True, {}, ("TRAIN", True), ("TRAIN", True)),
        (True, {"inference": True}, ("TEST", False), ("TEST", False)),
        (True, {"phase": "TEST"}, ("TEST", True), ("TEST", True)),
        (True, {"backward": "none"}, ("TRAIN", False), ("TRAIN", False)),
        (False, {}, ("TEST", False), ("TEST", True)),
        (False, {"phase": layertime.TRAIN}, ("TRAIN", True), ("TRAIN", True)),
        (False, {"backward": "full"}, ("TEST", True), ("TEST", True)),
    ],
)
def test_the_modules_mode_is_the_default_and_a_stated_one_wins(trains, flags, of_module, of_net):
    module = small().train(trains)
    assert mode_of(layertime.time(module, example=X, **flags, **ONCE)) == of_module
    assert mode_of(layertime.time(layertime.from_torch(module, X), **flags, **ONCE)) == of_net
    assert all(part.training == trains for part in module.modules())


def test_the_other_functions_and_their_flags():
    module, given = small().eval(), {"example": X, **ONCE}
    rows = layertime.inspect(module, example=X, depth=1, width=2).records()
    assert [(row["name"], row["parameter_gradient"]) for row in rows] == [
        (name, False) for name in ("input", "0", "2")
    ]
    assert rows[1]["shape"] == "2x6x6x6"
    assert layertime.explain(module, "2", conv="im2col", **given).macs == 2 * 36 * 2 * 3 * 9
    runs = layertime.sweep(module, {"batch": [2, 3]}, **given).runs
    assert [(run.net.batch, *mode_of(run)) for run in runs] == [(n, "TEST", False) for n in (2, 3)]
    run = layertime.time(module, batch=3, fuse=True, repeats=2, **given)
    assert (run.net.batch, len(run.samples_ms)) == (3, 2)
    assert run.layers[1].type == "Convolution+BatchNorm"


def test_rivals_train_unless_one_is_for_inference():
    module = small()
    race = layertime.compare(module, example=X, fuse=[False, True], **ONCE)
    assert list(map(mode_of, race.runs)) == [("TRAIN", True)] * 2
    race = layertime.compare(module, small().eval(), example=X, **ONCE)
    assert list(map(mode_of, race.runs)) == [("TEST", False)] * 2


def test_a_module_races_a_file(write):
    file = write(inputs(x=(2, 4, 6, 6)) + layer("ReLU", "x", "y"))
    race = layertime.compare(small().eval(), file, example=X, **ONCE)
    assert race.labels == ["Sequential", "net.prototxt"]
    assert list(map(mode_of, race.runs)) == [("TEST", False)] * 2


def test_a_compiled_module_has_its_own_paths_and_takes_a_dict():
    module = Model(lambda m, pair: m.stem(pair["image"]) * pair["mask"], stem=conv(4, 4))
    compiled, shapes = torch.compile(module, backend="eager"), {"mask": (1, 1, 6, 6)}
    found = layertime.inspect(compiled, example={"image": X, "mask": X}, shape=shapes)
    assert [row.module for row in found.layers] == ["input", "stem", ""]
    assert found.blobs["mask"] == list(shapes["mask"])


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: layertime.time(small()), "example="),
        (lambda: layertime.inspect(small(), example_input=X), "example="),
        (lambda: layertime.compare(small(), small(), exmple=X), "example="),
        (lambda: layertime.time(small(), example=X.shape), "must be a tensor"),
        (lambda: layertime.time("lenet", example=X), "shape or batch"),
    ],
)
def test_a_missing_or_misplaced_example_is_refused(call, remedy):
    with pytest.raises(layertime.InputError, match=remedy):
        call()
