"""What the GPU path computes."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layertime.binding.memory import open_device
from layertime.measure.sampler import Sampler
from layertime.measure.setup import set_up
from layertime.options.records import LAYOUTS, DeviceOptions
from layertime.verify import check
from tests.backends.geometries import convolutions, other_layers, poolings
from tests.gpu.helpers import REAL_GPU, STORAGE, assert_agrees
from tests.helpers import FORCE, conv, inputs, plan_of
from tests.layers.cases import DIFFERENTIABLE
from tests.layers.other_cases import OTHER_CASES
from tests.recordings import CAFFE, OPENCV, engines_of, open_recording, replay


def all_tuned(path, gpu):
    case = np.load(path)
    device = open_device(DeviceOptions(gpu=gpu))
    steps = plan_of(str(case["prototxt"]), phase=str(case["phase"])).steps
    return all(device.kernel(step, "im2col").engine != "plain" for step in steps)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("engine", ["im2col", "cudnn"])
def test_recordings(gpu, engine, layout, tmp_path, request, subtests):
    """In simulation CuPy's own kernels do not run, so only nets without plain layers count."""
    paths = [path for path in CAFFE + OPENCV if REAL_GPU or all_tuned(path, gpu)]
    assert len(paths) > 60 and any(path.stem == "net_mini_caffenet" for path in paths)
    if engine == "cudnn":  # the others would only run the same kernels again
        paths = [path for path in paths if "onvolution" in str(np.load(path)["prototxt"]).lower()]
    for path in paths:
        with subtests.test(path.stem):
            case, net = open_recording(path, tmp_path, gpu=gpu, conv=engine, layout=layout)
            replay(case, net)
            for layer, ran in engines_of(net):
                if layer.spec.type == "Convolution" and layer.is_planar:
                    direct = layer.conv.is_depthwise and engine == "im2col"
                    assert ran == ("depthwise" if direct else engine)
    assert REAL_GPU or request.getfixturevalue("card").logged("foreign") == []


def test_check_passes_and_reaches_every_kernel(gpu, cli, request, monkeypatch):
    every_plan = check._plans

    def without_repeats(precision, *others):
        """Where nothing is multiplied, tf32 runs the very kernels of fp32."""
        for case, plan in every_plan(precision, *others):
            if precision != "tf32" or plan.steps[-1].layer.macs:
                yield case, plan

    monkeypatch.setattr(check, "_plans", without_repeats)
    checks = cli(f"check -gpu {gpu} -format json").json["checks"]
    assert all(c["passed"] for c in checks)
    assert {c["precision"] for c in checks} >= {"fp32", "fp16", "fp64", "int8"}
    in_fp16 = {(c["engine"], c["layout"]) for c in checks if c["precision"] == "fp16"}
    assert in_fp16 >= set(itertools.product(["im2col", "cudnn", "depthwise", "tuned"], LAYOUTS))
    if not REAL_GPU:
        from layertime.backends.cuda.sources import declarations

        card = request.getfixturevalue("card")
        assert set(declarations()) == set(card.logged("launch"))
        assert card.logged("foreign") == []
        errors = [
            c["error"]
            for c in checks
            if c["precision"] == "tf32" and c["engine"] in ("im2col", "cudnn")
        ]
        assert min(errors) > 2e-5, "the simulator rounds to TF32 if allowed, so fp32 was strict"


ANY_CONVOLUTION = (
    convolutions()
    | convolutions(depthwise=True)
    | convolutions(kind="Deconvolution")
    | convolutions(1, 1, 1)
)


@given(ANY_CONVOLUTION, st.sampled_from([1, 2**15, 2**30]), st.sampled_from([8, 1024]), STORAGE)
@settings(max_examples=100)
def test_im2col_in_any_chunks(gpu, text, chunk_values, shortest_slice, storage):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "layertime.backends.cuda.convolution.im2col_cublas.MOST_CHUNK_VALUES", chunk_values
        )
        patch.setattr(
            "layertime.backends.cuda.convolution.im2col_cublas.SHORTEST_SLICE", shortest_slice
        )
        assert_agrees(text, gpu=gpu, **storage)


@given(ANY_CONVOLUTION, st.sampled_from(LAYOUTS))
@settings(max_examples=25)
def test_cudnn(gpu, text, layout):
    assert_agrees(text, gpu=gpu, conv="cudnn", layout=layout)


@given(poolings() | other_layers(), STORAGE)
@settings(max_examples=250)
def test_other_layers(gpu, text, storage):
    assert_agrees(text, gpu=gpu, **storage)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kernel", [7, 8, 11])
def test_depthwise_filters_with_more_taps_than_registers(gpu, kernel, layout):
    settings = f"num_output: 8 group: 8 kernel_size: {kernel} pad: 3"
    assert_agrees(
        FORCE + inputs(x=(2, 8, 13, 12)) + conv("x", "y", settings), gpu=gpu, layout=layout
    )


def test_wide_indices_and_a_grid_smaller_than_the_data(gpu, cli, monkeypatch):
    monkeypatch.setattr("layertime.backends.cuda.launcher.MOST_32_BIT_ELEMENTS", 0)
    monkeypatch.setattr("layertime.backends.cuda.launcher.MOST_BLOCKS", 3)
    assert cli(f"check -gpu {gpu} -precision fp32 -conv im2col").status == 0


@pytest.mark.parametrize("case", DIFFERENTIABLE | OTHER_CASES)
def test_cupy_accepts_every_layer_without_waiting_for_the_card(card, case):
    net = set_up(plan_of(FORCE + (DIFFERENTIABLE | OTHER_CASES)[case]), DeviceOptions(gpu=0))
    calls = Sampler(net).calls()
    card.log.clear()
    net.run(calls)
    assert card.log or net.plan.steps[-1].is_view
    ragged = any(step.layer.ragged_axis is not None for step in net.plan.steps)
    assert ragged or not (card.logged("sync") or 2 in card.logged("copy"))  # 2: device to host
