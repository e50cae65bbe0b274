"""Shared arrays and views change no result, even if every dead array holds NaN."""

import tracemalloc
from itertools import combinations
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import layertime
from layertime.backends.cpu.convolution.im2col_threaded import Im2col
from layertime.backends.cpu.device import Cpu
from layertime.backends.plain import Plain
from layertime.graph import packing
from layertime.graph.plan import Slot
from layertime.graph.planner import make_plan
from layertime.measure.sampler import Sampler
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions, NetOptions
from layertime.readers.loading import load_spec
from layertime.readers.prototxt.printer import to_prototxt
from layertime.verify.cases import FusedCase
from layertime.verify.check import CASES
from tests.binding.sharing import assert_alike, assert_sharing_changes_nothing, results_of
from tests.graph.fusable import fusable_nets
from tests.helpers import FORCE, conv, dense, inputs, layer, plan_of
from tests.layers.cases import DIFFERENTIABLE
from tests.layers.other_cases import OTHER_CASES
from tests.recordings import CAFFE

EXACT = DeviceOptions(precision="fp64", threads=1)
INFERENCE = {"phase": "TEST", "backward": "none"}
MODES = st.sampled_from([{}, {"phase": "TEST"}, {"backward": "caffe"}, INFERENCE])
LAYER_CASES = DIFFERENTIABLE | OTHER_CASES


@pytest.mark.parametrize("plain", [True, False], ids=["plain", "tuned"])
@pytest.mark.parametrize("case", LAYER_CASES)
def test_every_layer_reads_only_what_it_declares(case, plain, monkeypatch):
    if plain:
        monkeypatch.setattr(Cpu, "kernel", lambda self, step, engine: Plain(step, self))
    assert_sharing_changes_nothing(FORCE + LAYER_CASES[case], EXACT)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.type} {case.title}")
def test_every_path_of_the_tuned_kernels(case):
    options = case.options() if isinstance(case, FusedCase) else NetOptions()
    mode = {name: getattr(options, name) for name in ("fuse", "phase", "backward")}
    assert_sharing_changes_nothing(to_prototxt(case.spec()), EXACT, **mode)


@pytest.mark.parametrize("path", CAFFE, ids=lambda path: path.stem)
def test_the_recorded_nets(path):
    case = np.load(path)
    assert_sharing_changes_nothing(str(case["prototxt"]), EXACT, phase=str(case["phase"]))


@given(fusable_nets(), MODES, st.booleans(), st.sampled_from(["im2col", "winograd", "dft"]))
@settings(max_examples=40)
def test_random_nets(text, mode, fuse, engine):
    options = DeviceOptions(precision="fp64", conv=engine, threads=2)
    assert_sharing_changes_nothing(text, options, fuse=fuse, **mode)


MOVES = [
    ("Flatten", ""),
    ("Reshape", "reshape_param { shape { dim: [2, 1, 3, -1] } }"),
    ("Reshape", "reshape_param { shape { dim: [2, -1, 1, 1] } }"),
    ("Reshape", "reshape_param { shape { dim: [2, 3, 2, -1] } }"),
    ("Permute", "permute_param { order: [0, 1] }"),
    ("Dropout", ""),
    ("Flatten", "propagate_down: false"),
    ("Flatten", "loss_weight: 0.5"),
]
COMPUTING = [
    ("Power", "power_param { scale: 2 shift: 1 }"),
    ("Sigmoid", ""),
    ("AbsVal", ""),
    ("Bias", "bias_param { axis: 0 }"),
]


@st.composite
def nets_with_views(draw):
    """Any blob may be read again, or overwritten in place."""
    text = inputs(x=(2, 3, 2, 2)) + conv("x", "a", "num_output: 3 kernel_size: 1")
    blobs = ["x", "a"] if draw(st.booleans()) else ["a"]
    for number in range(draw(st.integers(2, 8))):
        bottom = draw(st.sampled_from([*blobs, *blobs[-1:] * 6]))
        kind, written = draw(st.sampled_from(MOVES + 2 * COMPUTING))
        top = bottom if (kind, written) in COMPUTING and draw(st.booleans()) else f"b{number}"
        text += layer(kind, bottom, top, written, name=f"n{number}")
        blobs.append(top)
    try:
        plan_of(text)
    except layertime.InputError as error:
        assume("shares that memory" not in str(error))
    return FORCE + text if draw(st.booleans()) else text


@given(nets_with_views(), MODES)
@settings(max_examples=100)
def test_views_change_no_blob_and_no_gradient(text, mode):
    viewing = set_up(plan_of(text, **mode), EXACT)
    shared = set_up(plan_of(text, share_arrays=True, **mode), EXACT)
    with mock.patch("layertime.graph.planner.mark_views"):
        copying = set_up(plan_of(text, **mode), EXACT)
    wanted = results_of(copying)
    assert_alike(results_of(viewing), wanted)
    assert_alike(results_of(shared, poisoned=True), wanted)
    ours, theirs = (
        [net.arrays[slot] for edge in net.plan.blobs.values() for slot in (edge.data, edge.diff)]
        for net in (viewing, copying)
    )
    assert_alike(ours, theirs)


@pytest.mark.parametrize(
    ("filters", "kernel", "kind", "written", "is_view"),
    [
        (4, 6, "Flatten", "", True),
        (1, 3, "Flatten", "", True),
        (4, 3, "Flatten", "", False),
        (4, 6, "Permute", "permute_param { order: [0, 2, 3, 1] }", True),
        (4, 6, "Permute", "permute_param { order: [1, 0] }", False),
        (4, 3, "Dropout", "", True),
    ],
)
def test_a_view_has_no_kernel_and_no_work(make_net, filters, kernel, kind, written, is_view):
    text = inputs(x=(2, 3, 6, 6)) + conv("x", "a", f"num_output: {filters} kernel_size: {kernel}")
    net = make_net(text + layer(kind, "a", "b", written) + dense("b", "c"), layertime.TEST)
    a, b, row = net.blobs["a"], net.blobs["b"], layertime.time_net(net, 1).layers[2]
    found = [np.shares_memory(a.data, b.data), np.shares_memory(a.diff, b.diff)]
    assert [*found, row.engine == "none", row.bytes == 0] == [is_view] * 4


@given(st.lists(st.tuples(st.integers(1, 2000), st.integers(0, 12), st.integers(0, 5))))
def test_no_two_live_arrays_overlap(arrays):
    lives = {Slot((size,)): (first, first + length) for size, first, length in arrays}
    for method in (packing._largest_first, packing._in_time_order):
        at = method(lives)
        assert all(offset % 256 == 0 for offset in at.values())
        for a, b in combinations(lives, 2):
            if lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]:
                assert at[a] + a.size <= at[b] or at[b] + b.size <= at[a]


def test_a_long_chain_needs_two_arrays():
    chain = "".join(layer("TanH", f"x{i}", f"x{i + 1}") for i in range(2100))
    plan = plan_of(inputs(x0=(2, 128)) + chain, share_arrays=True, backward="none")
    assert plan.elements()["data"] == 4 * 256  # with the input and the output


def test_what_resnet50_needs(cli):
    line = "inspect -model resnet50 -batch 16 -threads 2 -format json"
    assert cli(line).json["memory_bytes"] < 2.3e9
    assert cli(f"{line} -inference").json["memory"]["data"] < 160 * 2**20


@pytest.mark.parametrize("mode", [{}, INFERENCE | {"fuse": True}])
def test_the_estimate_is_what_gets_allocated(mode):
    plan = make_plan(load_spec("resnet20"), NetOptions(batch=32, share_arrays=True, **mode))
    tracemalloc.start()
    net = set_up(plan, DeviceOptions(threads=2))
    Sampler(net).sample()
    allocated = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert net.memory_bytes == pytest.approx(allocated, rel=0.12)


@pytest.mark.parametrize("warmup", [0, 1])
def test_a_bad_value_is_seen_before_its_array_is_reused(cli, write, warmup):
    huge = "power_param { scale: 1e30 }"
    text = inputs(x=(4, 9)) + layer("Power", "x", "a", huge) + layer("Power", "a", "b", huge)
    text += "".join(layer("TanH", *pair) for pair in ("bc", "cd", "de", "ef"))
    result = cli(f"time -iterations 1 -warmup {warmup} -format json -model", write(text)).json
    assert any("in the output of b are not finite (1 " in each for each in result["warnings"])


@given(fusable_nets(), MODES, st.booleans())
@settings(max_examples=25)
def test_a_check_finds_each_convolution_with_its_own_input(text, mode, fuse):
    text = text.replace("convolution_param", "param { lr_mult: 0 } convolution_param", 1)
    net = set_up(plan_of(text, share_arrays=True, fuse=fuse, **mode), EXACT)
    wanted = {}
    for kernel, t in net.layers():
        if kernel.layer.macs:
            wanted[kernel.step] = t.x.copy()
        kernel.forward(t)
    for kernel, t in net.visit(set(wanted)):
        for array in (t.y, *t.top_diffs, *t.gradients):
            array[...] = np.nan
        assert np.allclose(t.x, wanted.pop(kernel.step))
    assert not wanted


def test_a_search_that_writes_gradients_spoils_no_value(monkeypatch):
    """As cuDNN's does. The first convolution's top is still needed when the second is set up."""
    real = Im2col.prepare

    def prepare(kernel, t):
        real(kernel, t)
        for array in (*t.top_diffs, *t.gradients):
            array[...] = np.nan

    monkeypatch.setattr(Im2col, "prepare", prepare)
    text = inputs(x=(2, 4, 6, 6)) + conv("x", "a") + conv("x", "b") + layer("Eltwise", "a b", "c")
    text += conv("c", "d", "num_output: 4 kernel_size: 3 dilation: 2 pad: 2")
    assert_sharing_changes_nothing(FORCE + text, EXACT)
