"""Small nets, each modelled on a kind of file that people really have."""

import re
import tracemalloc

import pytest

from layertime import InputError
from layertime.backends.cpu import host
from layertime.measure.sampler import Sampler
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions
from tests.helpers import DATA, FORCE, conv, inputs, layer, plan_of

NETS = DATA / "nets"


def text_of(name):
    return (NETS / f"{name}.prototxt").read_text()


@pytest.mark.parametrize(
    ("name", "flags", "blob", "shape", "remark"),
    [
        ("engine", "", "c1", [2, 4, 14, 14], "warning: .*unknown engine `INTEL_SPATIAL`"),
        ("pool3d", "", "p1", [2, 4, 8, 8, 8], "^$"),
        ("c3d", "", "c1", [2, 4, 8, 16, 16], "^$"),
        ("video", "", "data", [2, 24, 16, 16], "-shape data=2,3,8,16,16"),
        ("video", "-shape data=2,3,8,16,16", "c1", [2, 4, 8, 16, 16], "label is 2 "),
        ("digits", "-stage deploy -shape data=1,1,28,28", "prob", [1, 10], "num_output is 10"),
        ("recurrent-batch", "", "rnn", [20, 3, 8], "^$"),
    ],
)
def test_it_loads_and_is_timed(cli, name, flags, blob, shape, remark):
    path = NETS / f"{name}.prototxt"
    done = cli(f"inspect -format json {flags} -model", path)
    assert done.json["blobs"][blob] == shape and re.search(remark, done.err)
    timed = cli(f"time -iterations 1 -format json {flags} -model", path)
    assert timed.json["totals"]["images_per_s"] > 0


def test_a_batch_of_images_that_becomes_a_sequence_needs_no_note():
    text = inputs(x=(6, 4), cont=(3, 2))
    text += layer("Reshape", "x", "steps", "reshape_param { shape { dim: [3, 2, 4] } }")
    text += layer("LSTM", "steps cont", "y", "recurrent_param { num_output: 2 }")
    assert plan_of(text).notes == []


@pytest.mark.parametrize(
    "written", ["$#batch_size#$", "$$n$$", "$[n]", "@@n@@", "%%n%%", "<N>", "{n}", "<%= n %>"]
)
def test_a_placeholder_is_called_one(written):
    with pytest.raises(InputError, match=r"^net.prototxt:6:.*template's placeholder"):
        plan_of(text_of("template").replace("$#batch_size#$", written))


def peak_and_estimate(text, **options):
    plan = plan_of(text, **options)
    tracemalloc.start()
    try:
        net = set_up(plan, DeviceOptions(threads=1))
        Sampler(net).sample()
        return tracemalloc.get_traced_memory()[1], net.memory_bytes
    finally:
        tracemalloc.stop()


TINY = FORCE + inputs(x=(1, 2, 8, 8))


@pytest.mark.parametrize(
    "text",
    [
        text_of("wide-interp"),
        text_of("pool-stride"),
        TINY + conv("x", "y", "num_output: 2 kernel_size: 3 pad: 3000 stride: 3000"),
        TINY + conv("x", "y", "num_output: 2 kernel_size: 3 pad: 3000 dilation: 3000"),
        TINY + layer("Pooling", "x", "y", "pooling_param { kernel_size: 3000 stride: 3000 }"),
        FORCE
        + inputs(x=(1, 1, 1, 8000))
        + layer("Interp", "x", "y", "interp_param { height: 8000 width: 1 }"),
    ],
    ids=["wide-interp", "pool-stride", "stride", "dilation", "kernel", "row to column"],
)
def test_small_blobs_take_little_memory(text):
    assert max(peak_and_estimate(text)) < 16 * 2**20


def test_the_estimate_covers_the_peak_where_one_image_is_huge():
    text = text_of("deconv-memory").replace("dim:40 dim:40", "dim:12 dim:12")
    peak, estimate = peak_and_estimate(text, batch=2)
    assert estimate == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize("free", [900, 1000, 1100, 1220])
def test_the_advised_batch_still_fits_when_less_is_free(cli, monkeypatch, free):
    monkeypatch.setattr(host, "memory", lambda: (2**32, free * 2**20))
    path = NETS / "deconv-memory.prototxt"
    batch = re.search(r"pass -batch (\d+)", cli("time -threads 1 -batch 1000000 -model", path).err)
    advised = cli(f"inspect -threads 1 -format json -batch {batch[1]} -model", path)
    assert advised.json["memory_bytes"] < 0.9 * free * 2**20
