"""Which axis of a prototxt's input counts its images, and what is said if none is known."""

import pytest

import layertime
from layertime.readers.prototxt.printer import to_prototxt
from layertime.readers.prototxt.reader import spec_from_text
from layertime.results.result import Energy
from tests.helpers import conv, dense, inputs, layer, plan_of

ONCE = {"iterations": 1, "warmup": 0}


def reshape(bottom, top, *dims):
    return layer("Reshape", bottom, top, f"reshape_param {{ shape {{ dim: {list(dims)} }} }}")


def lstm(bottoms):
    return layer("LSTM", bottoms, "y", "recurrent_param { num_output: 2 }")


SEQUENCE = inputs(x=(5, 3, 4), cont=(5, 3)) + lstm("x cont")
UNKNOWN = (
    inputs(x=(6, 4)) + dense("x", "fc") + layer("Softmax", "fc", "y", "softmax_param { axis: 0 }")
)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        (SEQUENCE, {"x": [5, 2, 4], "cont": [5, 2]}),
        (
            inputs(x=(3, 3, 4), cont=(3, 3), still=(3, 3)) + lstm("x cont still"),
            {"x": [3, 2, 4], "cont": [3, 2], "still": [2, 3]},
        ),
        (
            inputs(x=(3, 5, 4), cont=(5, 3))
            + layer("Permute", "x", "steps", "permute_param { order: [1, 0] }")
            + lstm("steps cont"),
            {"x": [2, 5, 4], "cont": [5, 2]},
        ),
        (inputs(x=(1, 1, 4), cont=(1, 1)) + lstm("x cont"), {"x": [1, 2, 4], "cont": [1, 2]}),
    ],
)
def test_a_sequence_has_its_streams_for_a_batch(text, shapes):
    net = layertime.inspect(text, batch=2)
    assert net.batch == 2 and {name: net.blobs[name] for name in shapes} == shapes


def test_a_sweep_varies_the_streams():
    runs = layertime.sweep(SEQUENCE, "batch=1,2", **ONCE).runs
    assert [(run.net.batch, run.layers[0].shape) for run in runs] == [
        (1, [5, 1, 4]),
        (2, [5, 2, 4]),
    ]


def test_channels_are_no_batch():
    text = inputs(x=(3, 8, 8)) + reshape("x", "one", 1, 3, 8, 8) + conv("one", "y")
    assert layertime.inspect(text).batch == 1


@pytest.mark.parametrize("batch", [1, 2])
def test_a_baked_batch_is_refused(batch):
    start = inputs(x=(batch, 3, 4, 4)) + conv("x", "c")
    assert layertime.inspect(start + reshape("c", "y", 0, -1), batch=4).blobs["y"] == [4, 64]
    with pytest.raises(layertime.InputError, match=f"layer y: it fixes the batch at {batch}"):
        layertime.inspect(start + reshape("c", "y", batch, -1), batch=4)


def test_an_unknown_batch_gives_times_and_no_rate(cli, write):
    flags = "-iterations 2 -epoch-size 9 -output run.json -output run.log -output run.csv -model"
    done = cli(f"time {flags}", write(UNKNOWN))
    assert "ms an iteration" in done.out and "-batch-axis" in done.out and "/ Tf" not in done.out
    for run in map(layertime.load_result, ("run.json", "run.log")):
        assert {run.net.batch, run.forward_images_per_s, run.images_per_s, run.epoch_s} == {None}
    assert layertime.report("run.log", batch_axis=0).net.batch == 6
    run.energy = Energy(watts=9, joules_per_image=1, images_per_s_per_watt=1, seconds=1)
    run.energy = run.energy.at_batch(None)
    assert "9.00 W, over" in str(run)


def test_every_kind_of_result_shows_without_a_batch():
    for result in (
        layertime.inspect(UNKNOWN),
        layertime.explain(UNKNOWN, **ONCE),
        layertime.compare(UNKNOWN, fuse=[False, True], **ONCE),
        layertime.sweep(UNKNOWN, "width=1,2", **ONCE),
    ):
        assert "-batch-axis" in str(result) and "None" not in str(result) and result.records()
    assert "The shortest iteration" in result._repr_html_()


def test_batch_needs_its_axis():
    with pytest.raises(layertime.InputError, match=r"layer y works along axis 0.*`batch_axis`"):
        layertime.inspect(UNKNOWN, batch=2)
    assert layertime.Net(UNKNOWN, batch=2, batch_axis=0).blobs["y"].shape == (2, 4)


def test_caffes_log_of_a_sequence_counts_streams(write):
    echo = to_prototxt(spec_from_text(SEQUENCE)).rstrip()
    lines = ["Use CPU.", "Initializing net from parameters: \n" + echo]
    lines += ["Creating Layer in", "Top shape: 5 3 4 (60)", "Top shape: 5 3 (15)"]
    lines += ["Creating Layer y", "Top shape: 5 3 2 (30)", "Testing for 1 iterations."]
    lines += ["y\tforward: 1 ms.", "y\tbackward: 1 ms.", "Average Forward pass: 1 ms."]
    lines += ["Average Backward pass: 1 ms."]
    log = "".join(f"I0102 10:00:00.000000  4242 caffe.cpp:400] {line}\n" for line in lines)
    assert layertime.load_result(write(log, "caffe.log")).net.batch == 3


def test_pictures_are_counted_even_after_another_input():
    text = inputs(step=(1, 1), pictures=(4, 3, 6, 6)) + conv("pictures", "y")
    assert plan_of(text).batch == 4 and plan_of(text, batch_axis=0).batch == 1
    assert [edge.shape for edge in plan_of(text, batch=8).inputs] == [(1, 1), (8, 3, 6, 6)]
