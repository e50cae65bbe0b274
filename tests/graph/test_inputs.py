"""Training files without their data."""

import numpy as np
import pytest

from layertime import InputError
from tests.helpers import conv, dense, inputs, layer, plan_of

CLASSIFIER = dense("data", "scores", 7) + layer("SoftmaxWithLoss", "scores label", "loss")
DATABASE = 'data_param { batch_size: 6 source: "db" }'


@pytest.mark.parametrize(
    ("kind", "settings", "shape", "reason"),
    [
        ("Data", DATABASE + " transform_param { crop_size: 9 }", (6, 3, 9, 9), "crop_size; colour"),
        (
            "Data",
            DATABASE + " transform_param { crop_size: 9 mean_value: [1, 2] }",
            (6, 2, 9, 9),
            "mean_value",
        ),
        ("Data", DATABASE.replace("db", "mnist_train"), (6, 1, 28, 28), "mnist"),
        ("Data", DATABASE.replace("db", "CIFAR10"), (6, 3, 32, 32), "cifar"),
        (
            "ImageData",
            "image_data_param { batch_size: 2 new_height: 5 new_width: 4 is_color: false }",
            (2, 1, 5, 4),
            "grey",
        ),
        (
            "WindowData",
            "window_data_param { batch_size: 2 crop_size: 8 }",
            (2, 3, 8, 8),
            "crop_size",
        ),
        (
            "AnnotatedData",
            DATABASE + " transform_param { resize_param { height: 5 width: 6 } }",
            (6, 3, 5, 6),
            "resize_param",
        ),
        (
            "MemoryData",
            "memory_data_param { batch_size: 2 channels: 3 height: 4 width: 5 }",
            (2, 3, 4, 5),
            "one label an image",
        ),
    ],
)
def test_shapes_come_from_clues_and_are_announced(kind, settings, shape, reason):
    plan = plan_of(layer(kind, "", "data label", settings) + CLASSIFIER)
    assert [edge.shape for edge in plan.inputs] == [shape, shape[:1]]
    assert reason in plan.notes[0].cause and "-shape" in plan.notes[0].remedy


@pytest.mark.parametrize("kind", ["Data", "HDF5Data", "Python"])
def test_without_a_clue_the_flag_is_shown(kind):
    text = layer(kind, "", "data label", DATABASE) + CLASSIFIER
    with pytest.raises(InputError, match=r"^net.prototxt:1:1: [^\n]*-shape data=6,C,H,W[^\n]*$"):
        plan_of(text)
    assert [edge.shape for edge in plan_of(text, shape={"data": (3, 5)}).inputs] == [(3, 5), (3,)]


@pytest.mark.parametrize(
    ("loss", "shape"), [("SoftmaxWithLoss", (6, 1, 9, 9)), ("EuclideanLoss", (6, 4, 9, 9))]
)
def test_a_label_takes_the_shape_that_its_loss_needs(loss, shape):
    text = layer("Data", "", "data label", DATABASE + " transform_param { crop_size: 9 }")
    assert (
        plan_of(text + conv("data", "map") + layer(loss, "map label", "loss")).blobs["label"].shape
        == shape
    )


def test_a_misleading_name_yields_to_the_next_layer():
    text = layer("Data", "", "pair", DATABASE.replace("db", "mnist")) + layer(
        "Slice", "pair", "a b"
    )
    assert plan_of(text).blobs["pair"].shape == (6, 2, 28, 28)


def test_a_shape_for_no_input_is_refused():
    with pytest.raises(
        InputError, match=r"names dta, which is not an input. The inputs: data and label"
    ):
        plan_of(inputs(data=(2, 3), label=(2,)) + CLASSIFIER, shape={"dta": (1,)})


def test_labels_are_valid_behind_layers_that_move_them(make_net):
    text = inputs(data=(400, 3), raw=(400, 1)) + layer(
        "Reshape", "raw", "label", "reshape_param { shape { dim: -1 } }"
    )
    net = make_net(text + CLASSIFIER + layer("Accuracy", "scores label", "accuracy"))
    assert np.unique(net.blobs["raw"].data).tolist() == list(range(7))


def test_dummy_zeros_become_random_data(make_net):
    net = make_net(
        layer("DummyData", "", "x", "dummy_data_param { num: 9 channels: 9 height: 9 width: 9 }")
        + layer("ReLU", "x", "y")
    )
    assert net.blobs["x"].data.std() == pytest.approx(1, abs=0.05)


def first_input(settings, rest=CLASSIFIER, kind="Data", name=""):
    plan = plan_of(f'name: "{name}"' + layer(kind, "", "data label", settings) + rest)
    return next(iter(plan.inputs)).shape


def video(settings, transform=""):
    return (
        f"video_data_param {{ batch_size: 2 new_length: 5 {settings} }} "
        f"transform_param {{ crop_size: 8 {transform} }}"
    )


@pytest.mark.parametrize(
    ("settings", "channels"),
    [
        (video("num_segments: 3 modality: FLOW", "mean_value: 128"), 30),
        (video("", "is_flow: true"), 10),
        (video("num_segments: 3"), 30),
        (video("num_segments: 3 modality: RGB", f"mean_value: {[1] * 45}"), 45),
        (video("num_segments: 3", f"mean_value: {[1] * 45}"), 45),
        (video("num_segments: 3", "mean_value: [1, 2, 3]"), 45),
        (video("modality: RGB grayscale: true"), 5),
        (video(""), 15),
    ],
)
def test_the_channels_of_stacked_frames(settings, channels):
    assert first_input(settings, kind="VideoData") == (2, channels, 8, 8)


@pytest.mark.parametrize(
    "reader",
    [
        conv("data", "y", "num_output: 2 kernel_size: [3, 3, 3]"),
        conv("data", "y", "num_output: 2 kernel_size: 3 kernel_depth: 3", kind="CONVOLUTION3D"),
        conv("data", "y", "num_output: 2 kernel_shape { dim: [3, 3, 3] }", kind="NdConvolution"),
        layer("BatchNorm", "data", "a")
        + conv("a", "b")
        + layer("Pooling", "b", "y", "pooling_param { kernel_size: [1, 2, 2] }"),
    ],
)
def test_clips_get_five_axes_where_a_later_layer_is_3d(reader):
    assert first_input(video(""), reader, "VideoData") == (2, 3, 5, 8, 8)
    c3d = "image_data_param { batch_size: 2 crop_size: 8 new_length: 5 }"
    assert first_input(c3d, reader, "VIDEO_DATA") == (2, 3, 5, 8, 8)
    with pytest.raises(InputError, match="-shape data=6,C,FRAMES,H,W"):
        first_input(DATABASE + " transform_param { crop_size: 8 }", reader)


def test_clips_stay_stacked_where_the_net_reshapes_them_itself():
    rest = layer("Reshape", "data", "a", "reshape_param { shape { dim: [0, 5, 3, 8, 8] } }")
    rest += conv("a", "y", "num_output: 2 kernel_size: [3, 3, 3]")
    assert first_input(video(""), rest, "VideoData") == (2, 15, 8, 8)


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ("dense_image_data_param { batch_size: 4 new_height: 6 new_width: 8 }", (4, 3, 6, 8)),
        ("dense_image_data_param { new_height: 6 crop_height: 5 crop_width: 7 }", (1, 3, 5, 7)),
        ('odd_param { batch_size: "x" crop_size: 5 is_color: false other: 1 }', (1, 1, 5, 5)),
        ("my_video_param { new_length: 5 crop_size: 8 is_flow: true }", (1, 10, 8, 8)),
        ("seg_param { crop_size: 8 force_gray: true }", (1, 1, 8, 8)),
        ("pair_param { crop_size: 8 mean_value: [1, 1, 1, 1] }", (1, 4, 8, 8)),
        ("data_param { batch_size: 2 new_height: 6 new_width: 8 }", (2, 3, 6, 8)),
    ],
)
def test_clues_are_read_from_a_forks_own_block(settings, shape):
    assert first_input(settings, kind="DenseImageData") == shape


def test_what_is_not_read_of_a_forks_block_is_named():
    plan = plan_of(layer("Data", "", "data", "seg_param { crop_size: 8 shuffle: true bogus: 1 }"))
    [warning] = plan.warnings
    assert "seg_param is read for the input's shape, ignoring shuffle and bogus" in warning.cause


def test_a_misspelt_block_is_not_taken_for_a_forks():
    with pytest.raises(InputError, match="Did you mean transform_param"):
        first_input(DATABASE + " transfrom_param { crop_size: 8 }")


TEN_CLASSES = dense("data", "scores", 10) + layer("SoftmaxWithLoss", "scores label", "loss")


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        (DATABASE, (6, 1, 28, 28)),
        (DATABASE + " transform_param { crop_size: 24 }", (6, 1, 24, 24)),
        (DATABASE + " transform_param { crop_size: 227 }", (6, 3, 227, 227)),
        (DATABASE.replace("db", "cifar10_lmdb"), (6, 3, 32, 32)),
        (DATABASE.replace("db", "examples/mnist/cifar10_lmdb"), (6, 3, 32, 32)),
        (DATABASE.replace("db", "/data/workplaces/train"), (6, 1, 28, 28)),
        (DATABASE.replace("db", "/home/coco/train"), (6, 1, 28, 28)),
        (
            DATABASE.replace("db", "examples/mnist/faces") + " transform_param { crop_size: 224 }",
            (6, 3, 224, 224),
        ),
    ],
)
def test_the_nets_name_yields_to_better_clues(settings, shape):
    assert first_input(settings, TEN_CLASSES, name="mnist") == shape


@pytest.mark.parametrize(
    ("settings", "rest"),
    [
        (DATABASE + " transform_param { mean_value: [1, 2, 3] }", TEN_CLASSES),
        (DATABASE.replace("db", "ilsvrc12_train_lmdb"), TEN_CLASSES),
        (DATABASE, CLASSIFIER),
    ],
)
def test_a_name_that_the_file_contradicts_is_no_clue(settings, rest):
    with pytest.raises(InputError, match="Pass -shape data=6,C,H,W"):
        first_input(settings, rest, name="mnist")


def source(path, more=""):
    return f"{DATABASE.replace('db', path)} {more}"


@pytest.mark.parametrize(
    "settings",
    [
        source("mnist_100x100"),
        source("cifar10_224_lmdb"),
        source("data/224/cifar10_lmdb"),
        source("cifar10", 'transform_param { mean_file: "mean_40.binaryproto" }'),
        source("cifar10", 'transform_param { mean_file: "imagenet_mean.binaryproto" }'),
        source("cluttered_mnist"),
        source("data/mnist64/train"),
        source("56X40/mnist_train"),
        source("mnist", 'transform_param { mean_file: "mean_64x64.binaryproto" }'),
        source("mnist", "transform_param { crop_h: 20 }"),
        source("mnist", "my_param { img_size: 96 }"),
        video("modality: DEPTH"),
    ],
)
def test_no_shape_is_guessed_against_the_evidence(settings):
    with pytest.raises(InputError, match="Pass -shape data="):
        first_input(settings, TEN_CLASSES)


def test_a_size_in_the_net_s_name_is_evidence_and_a_depth_is_not():
    assert first_input(source("cifar10"), TEN_CLASSES, name="resnet_56")
    with pytest.raises(InputError, match="Pass -shape data="):
        first_input(source("cifar10"), TEN_CLASSES, name="alexnet_224")


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        (source("mnist_28x28_train_60000").replace(": 6", ": 64"), (64, 1, 28, 28)),
        (source("/mnt/disk20/cifar-100/train_50k_v2"), (6, 3, 32, 32)),
        (source("mnist_100x100", "transform_param { crop_size: 96 }"), (6, 1, 96, 96)),
        (source("cifar10_gray"), (6, 1, 32, 32)),
        (source("colored_mnist"), (6, 3, 28, 28)),
    ],
)
def test_what_else_a_sources_name_says(settings, shape):
    assert first_input(settings, dense("data", "y")) == shape


def test_another_phase_may_show_that_the_images_are_larger():
    def with_test_layer(kind, settings):
        other = layer(kind, "", "data", f"{settings} include {{ phase: TEST }}")
        return first_input(source("cifar10", "include { phase: TRAIN }"), other + TEN_CLASSES)

    assert with_test_layer("Data", "transform_param { crop_size: 28 }") == (6, 3, 32, 32)
    with pytest.raises(InputError, match="Pass -shape data="):
        with_test_layer("Data", "transform_param { crop_size: 64 }")
    with pytest.raises(InputError, match="Pass -shape data="):
        with_test_layer("Input", "input_param { shape { dim: [1, 3, 24, 24] } }")


def test_a_mistaken_group_does_not_double_the_channels():
    grouped = conv("data", "y", "num_output: 4 kernel_size: 1 group: 2")
    with pytest.raises(InputError, match=r"(?s)3 input channels do not.*assuming data is 6×3×9×9"):
        first_input(DATABASE + " transform_param { crop_size: 9 }", grouped)


def test_box_targets_and_their_weights_take_the_scores_shape():
    text = layer("Python", "", "data targets inner outer") + conv("data", "map")
    text += layer("SmoothL1Loss", "map targets inner outer", "loss")
    plan = plan_of(text, shape={"data": (2, 3, 5, 5)})
    assert plan.blobs["outer"].shape == (2, 4, 5, 5)
