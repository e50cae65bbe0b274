"""The GPU's kernels time the stages that they declare, and `explain` repeats no more."""

import gc

import pytest

from layertime.binding.memory import open_device
from layertime.options.records import LAYOUTS, DeviceOptions
from tests.gpu.helpers import ROUND
from tests.helpers import FORCE, conv, inputs, plan_of
from tests.layers.counted import CASES, N
from tests.reports.claims import check_claims
from tests.reports.explaining import CONVOLUTIONS, EVERY_TYPE, explain_last_layer, variants

TUNED = {
    name: text for name, text in CONVOLUTIONS.items() if name not in ("strided", "many filters")
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("engine", ["im2col", "cudnn"])
@pytest.mark.parametrize("case", TUNED)
def test_claims_under_both_engines(quick, gpu, cli, write, case, engine, layout):
    for text, mode in variants(TUNED[case]):
        flags = f"-gpu {gpu} -backward {mode} -conv {engine} -layout {layout}"
        check_claims(*explain_last_layer(cli, write, text, flags))


@pytest.mark.parametrize("case", EVERY_TYPE)
def test_claims_about_every_type(quick, gpu, cli, write, case):
    check_claims(*explain_last_layer(cli, write, FORCE + EVERY_TYPE[case], f"-gpu {gpu}"))


def stages_of(gpu, text, **options):
    """The values that the last layer's kernel declares for each stage, forward and backward."""
    device = open_device(DeviceOptions(gpu=gpu, **options))
    kernel = device.kernel(plan_of(FORCE + text).steps[-1], "im2col")
    passes = (kernel.forward_stages(), kernel.backward_stages())
    return [{name: work.values for name, work in stages.items()} for stages in passes]


def test_channels_last_needs_no_reordering_and_1x1_no_copy(gpu):
    def names(kernel, layout):
        text = inputs(x=(2, 8, 7, 7)) + conv("x", "y", f"num_output: 8 kernel_size: {kernel}")
        forward, backward = stages_of(gpu, text, layout=layout)
        return {*forward, *backward} - {"gemm", "weight_gemm", "data_gemm", "bias"}

    assert names(3, "nchw") == names(1, "nchw") == {"im2col", "col2im", "reorder"}
    assert names(3, "nhwc") == {"im2col", "col2im"}
    assert names(1, "nhwc") == set()


def test_filters_of_an_odd_depth_are_padded_in_each_pass(gpu):
    text = inputs(x=(2, 3, 7, 7)) + conv("x", "y", "num_output: 5 kernel_size: 3")
    for precision, depth in (("fp32", 28), ("fp16", 32)):
        forward, backward = stages_of(gpu, text, precision=precision)
        assert forward["pad"] == backward["pad"] == 5 * (27 + depth)


def test_an_inner_product_reorders_channels_last_maps(quick, gpu, cli, write):
    text = inputs(x=(2, 3, 7, 7)) + conv("x", "y", "num_output: 5 kernel_size: 3")
    text += """layer { name: "fc" type: "InnerProduct" bottom: "y" top: "z"
                       inner_product_param { num_output: 4 } }"""
    assert [stages["reorder"] for stages in stages_of(gpu, text, layout="nhwc")] == [500, 500]
    assert not any("reorder" in stages for stages in stages_of(gpu, text))
    check_claims(*explain_last_layer(cli, write, FORCE + text, f"-gpu {gpu} -layout nhwc"))


def test_im2col_also_reorders(gpu):
    step = plan_of(FORCE + CASES["Convolution"][0]).steps[-1]
    kernel = open_device(DeviceOptions(gpu=gpu)).kernel(step, "im2col")
    for stages in (kernel.forward_stages(), kernel.backward_stages()):
        assert stages["reorder"].values == 2 * 144
    assert kernel.backward_stages()["col2im"].values == 2 * 12 * 4 * 9 + N


def test_the_timeline_gives_each_call_and_stage_its_own_time(card, monkeypatch):
    monkeypatch.setattr(card.queue, "launch_s", 0)
    monkeypatch.setattr("layertime.backends.cuda.timeline.STRETCH", 2)
    device = open_device(DeviceOptions(gpu=0))

    def call(*laps):
        def run():
            for stage, seconds in laps:
                card.queue.submit("work", seconds=seconds)
                if stage:
                    device.timeline.lap(stage)

        return run

    calls = [call(("im2col", 1), ("gemm", 2), ("im2col", 4)), call(("", 8)), call(("bias", 16))]
    with device.running():
        profile = device.profile(calls)
    assert [*profile.calls, profile.total] == pytest.approx([7, 8, 16, 31])
    assert profile.stages == [
        pytest.approx({"im2col": 5, "gemm": 2}),
        {},
        pytest.approx({"bias": 16}),
    ]


def test_the_second_ceilings_reuse_the_memory_of_the_net(card, cli, write, monkeypatch):
    from layertime.backends.cuda import device

    held = []
    monkeypatch.setattr(device, "measure_ceilings", lambda *_: held.append(card.used) or ROUND)
    gc.collect()
    assert cli("time -model lenet -batch 2 -iterations 1 -gpu 0").status == 0
    assert len(held) == 2 and held[1] <= held[0]
