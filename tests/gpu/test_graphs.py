"""Whole passes, replayed from CUDA graphs."""

import gc
import json

import numpy as np
import pytest

import layertime
from layertime.backends.device import CaptureError
from layertime.binding.memory import open_device
from layertime.errors import RunError
from layertime.measure.sampler import Sampler
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions
from layertime.verify.cases import CASES
from layertime.verify.replay import capture_and_check
from tests.helpers import FORCE, SMALL_CAFFENET, conv, dense, inputs, layer, plan_of
from tests.layers.cases import DIFFERENTIABLE
from tests.layers.other_cases import OTHER_CASES

QUICK = "-model small.prototxt -gpu 0 -batch 1 -iterations 3"
BLOCK = FORCE + inputs(x=(2, 3, 6, 6)) + conv("x", "c") + layer("BatchNorm", "c", "c", name="bn")
BLOCK += layer("Scale", "c", "c", name="scale") + layer("ReLU", "c", "c", name="relu")
BLOCK += layer("Pooling", "c", "p", "pooling_param { kernel_size: 2 stride: 5 }")
BLOCK += layer("Dropout", "p", "p", name="drop") + dense("p", "y")
TILED = inputs(x=(2, 3, 5, 5)) + conv("x", "c") + layer("Tile", "c", "y", "tile_param { tiles: 2 }")
FILTERED = inputs(x=(2, 3, 5, 5), keep=(2, 1)) + conv("x", "c") + layer("Filter", "c keep", "kept")


def captured(text, net_options=(), **options):
    plan = plan_of(text, share_arrays=True, **dict(net_options))
    sampler = Sampler(set_up(plan, DeviceOptions(gpu=0, **options)))
    sampler.why_eager = capture_and_check(sampler)
    return sampler


@pytest.fixture
def short_kernels(card, monkeypatch):
    """A card that outruns Python: with its launch, each kernel takes 3 µs to Python's 8."""
    monkeypatch.setattr(card.streams, "kernel_seconds", 2e-6)
    monkeypatch.setattr(card, "cudnn_seconds", dict.fromkeys(range(8), 2e-6))


@pytest.mark.parametrize("engine", ["im2col", "cudnn"])
def test_a_pass_takes_the_cards_time_and_not_pythons(card, cli, small, short_kernels, engine):
    report = cli(f"compare {QUICK} -conv {engine} -launch eager,graph -output race.json")
    with open("race.json", encoding="utf-8") as file:
        eager, graph = json.load(file)["runs"]
    launches = sum(card.logged("graph")[-2:])
    waking_ms = 2 * 1e3 * card.queue.call_s  # once for each pass
    assert [run["settings"]["launch"] for run in (eager, graph)] == ["eager", "graph"]
    assert graph["totals"]["p50_ms"] == pytest.approx(3e-3 * launches + waking_ms)
    assert eager["totals"]["p50_ms"] >= 8e-3 * launches
    layers = [row[way] for row in graph["layers"] for way in ("forward", "backward") if row[way]]
    assert sum(timing["mean_ms"] for timing in layers) == pytest.approx(3e-3 * launches)
    assert "Launching from Python costs" in report.out
    bound = [any("launch-bound" in text for text in run["warnings"]) for run in (eager, graph)]
    assert bound == [True, False]


def test_graphs_are_the_default_and_the_cpu_launches_nothing(gpu, cli, small):
    done = cli(f"time -model small.prototxt -iterations 1 -gpu {gpu} -output run.json")
    assert "launch    graph" in done.out
    assert layertime.load_result("run.json").settings.launch == "graph"
    on_cpu = "time -model small.prototxt -iterations 1"
    assert cli(f"{on_cpu} -format json").json["settings"]["launch"] is None
    assert [cli(f"{on_cpu} {flags}").status for flags in ("-launch eager", "-gpu 0 -launch x")] == [
        2,
        2,
    ]
    race = f"compare -model small.prototxt -iterations 1 -devices cpu,{gpu} -launch eager,graph"
    labels = ["cpu", f"gpu {gpu} eager", f"gpu {gpu} graph"]
    assert cli(f"{race} -format json").json["labels"] == labels


def test_an_earlier_releases_run_on_a_gpu_was_eager(card, cli, small, write):
    content = cli(f"time {QUICK} -format json").json
    del content["settings"]["launch"], content["settings"]["why_eager"]
    assert layertime.load_result(write(json.dumps(content), "old.json")).settings.launch == "eager"


def test_auto_chooses_by_the_time_in_a_graph(card, cli, write, short_kernels, monkeypatch):
    """im2col's dozen launches are 36 µs of the card's time, and about 100 of Python's."""
    monkeypatch.setattr(card, "cudnn_seconds", dict.fromkeys(range(8), 2e-5))
    line = f"time -model {write(FORCE + inputs(x=(2, 4, 6, 6)) + conv('x', 'y'))} -gpu 0 -conv auto"
    ran = [
        cli(f"{line} -iterations 1 -launch {launch} -format json").json["layers"][-1]["engine"]
        for launch in ("graph", "eager")
    ]
    assert ran == ["im2col", "cudnn"]


def test_each_replay_drops_other_values(gpu):
    plan = plan_of(FORCE + inputs(x=(4, 64)) + layer("Dropout", "x", "y"))
    sampler = Sampler(net := set_up(plan, DeviceOptions(gpu=gpu)))
    sampler.why_eager = capture_and_check(sampler)
    masks, t = set(), net.tensors[-1]
    for _ in range(3):
        net.run(sampler.calls())
        assert np.array_equal(t.y.get() == 0, t.dx.get() == 0)
        masks.add((t.y.get() == 0).tobytes())
    assert len(masks) == 3 and len(sampler.calls()) == 3


def test_the_check_leaves_running_statistics_as_they_were(gpu):
    sampler = Sampler(net := set_up(plan_of(BLOCK), DeviceOptions(gpu=gpu)))
    sampler.sample()
    before = [array.get().tolist() for array in net.tensors[2].params]
    sampler.why_eager = capture_and_check(sampler)
    assert [array.get().tolist() for array in net.tensors[2].params] == before


@pytest.mark.parametrize(
    ("options", "net_options"),
    [
        ({"conv": "im2col"}, {}),
        ({"conv": "cudnn", "layout": "nhwc", "precision": "fp16"}, {"fuse": True}),
        ({"precision": "int8"}, {"phase": "TEST", "backward": "none", "fuse": True}),
    ],
)
def test_a_graph_that_lacks_any_one_launch_is_caught(card, options, net_options):
    from layertime.verify.replay import check_replay

    known = set(card.streams.graphs)
    sampler = captured(BLOCK, net_options, **options)
    graphs = [card.streams.graphs[handle] for handle in card.streams.graphs.keys() - known]
    net, unnoticed = sampler.net, []
    restore, *replayed = ([call] for call in sampler.calls())
    eager = [restore, list(net.forward_calls.values()), list(net.backward_calls.values())]
    for graph in graphs:
        whole = graph.works
        for index, work in enumerate(whole):
            graph.works = whole[:index] + whole[index + 1 :]
            try:
                with net.running():
                    check_replay(net, eager, [restore, *replayed])
                unnoticed.append(work.detail)
            except RunError:
                pass
        graph.works = whole
    assert unnoticed == [] and sum(len(graph.works) for graph in graphs) > 8


def test_gemms_that_miss_the_graph_stop_the_run(card, cli, small, monkeypatch):
    monkeypatch.setattr(card.cublas, "set_stream", lambda *_: None)
    monkeypatch.setattr(card.cublas, "stream", 0)
    done = cli(f"time {QUICK}")
    assert (done.status, done.out) == (1, "") and "Use -launch eager" in done.err
    assert all("missed the graph" in fault for fault in card.faults) and card.faults
    card.faults.clear()
    assert cli(f"time {QUICK} -launch eager").status == 0


def test_check_notices_them_too(card, cli, monkeypatch):
    monkeypatch.setattr("layertime.verify.check.CASES", CASES[:1])
    monkeypatch.setattr(card.cublas, "set_stream", lambda *_: None)
    monkeypatch.setattr(card.cublas, "stream", 0)
    line = "check -gpu 0 -precision fp32 -layout nchw -conv im2col"
    assert [cli(line).status, cli(f"{line} -launch eager").status] == [1, 0]
    card.faults.clear()


def test_an_overflow_does_not_hide_an_empty_graph(gpu):
    from layertime.verify.replay import check_replay

    text = inputs(x=(2, 8)) + layer("Power", "x", "y", "power_param { shift: 1e9 }")
    net = set_up(plan_of(text, backward="none"), DeviceOptions(gpu=gpu, precision="fp16"))
    eager = [list(net.forward_calls.values())]
    with net.running():
        check_replay(net, eager, eager)
        with pytest.raises(RunError):
            check_replay(net, eager, [[]])


def test_a_net_without_outputs_has_nothing_to_compare(card):
    assert not captured(
        inputs(x=(2, 8)) + layer("ReLU", "x", "y") + layer("Silence", "y", "")
    ).why_eager


def test_a_capture_that_fails_only_as_it_ends_leaves_the_net_eager(card, monkeypatch):
    import cupy

    def unjoined(stream, real=cupy.cuda.Stream.end_capture):
        real(stream)
        raise cupy.cuda.runtime.CUDARuntimeError(904)

    monkeypatch.setattr(cupy.cuda.Stream, "end_capture", unjoined)
    assert captured(BLOCK).why_eager.startswith("the net cannot be captured")


def test_sums_in_no_fixed_order_are_no_mismatch(card, monkeypatch):
    from layertime.backends.cuda.convolution.cudnn import Cudnn
    from tests.simulator.streams import Work

    def gradients(self, x, w, dy, dx, dw, real=Cudnn.gradients):
        def shake():
            card.view(dw)[...] *= 1 + 1e-3 * random.standard_normal(dw.shape)

        real(self, x, w, dy, dx, dw)
        card.streams.submit(self.device.xp.cuda.get_current_stream().ptr, Work("cudnn", 0, shake))

    random = np.random.default_rng(0)
    monkeypatch.setattr(Cudnn, "gradients", gradients)
    assert not captured(BLOCK, conv="cudnn").why_eager


@pytest.mark.parametrize("share_arrays", [True, False])
def test_the_check_spoils_nothing_that_a_pass_does_not_write(share_arrays, monkeypatch, subtests):
    """On the CPU, where plain layers really run."""
    from layertime.verify.replay import _results

    monkeypatch.setattr("layertime.backends.cpu.device.Cpu.spoil", lambda _, a: a.fill(np.nan))
    for name, text in (DIFFERENTIABLE | OTHER_CASES | {"small": SMALL_CAFFENET}).items():
        with subtests.test(name):
            net = set_up(plan_of(FORCE + text, share_arrays=share_arrays), DeviceOptions(threads=1))
            for kernel in net.kernels:
                kernel.buffers = []  # the CPU's do not say which are constant
            found = _results(net, [Sampler(net).calls()])
            assert all(np.isfinite(array).all() for arrays in found.values() for array in arrays)


def test_a_plain_layers_temporary_arrays_stay_with_the_graph(card):
    import cupy

    sampler = captured(TILED)
    net = sampler.net
    assert not sampler.why_eager
    with net.running():
        net.device.memory_limit()  # which frees all that is not in use
        others = [cupy.empty(size, np.uint8) for size in (512, 2048, 8192)]
    card.log.clear()
    net.run(sampler.calls())
    assert card.logged("foreign") and others and not card.faults


def test_a_net_that_waits_for_the_host_runs_eagerly_and_names_the_layer(card, cli, write):
    done = cli("time -gpu 0 -iterations 1 -output run.json -model", write(FILTERED))
    assert "eager, because kept cannot be captured" in done.out
    assert layertime.load_result("run.json").settings.launch == "eager"


def test_so_does_a_plain_layer_that_multiplies_with_cupy(card):
    assert "cuBLAS" in captured(FORCE + DIFFERENTIABLE["LSTM"]).why_eager


@pytest.mark.parametrize("fit_together", [True, False])
def test_rivals_launch_alike(card, cli, write, monkeypatch, fit_together):
    monkeypatch.setattr("layertime.measure.rivals._fit_together", lambda *_: fit_together)
    models = f"-model {write(BLOCK, 'a.prototxt')} -model {write(FILTERED, 'b.prototxt')}"
    report = cli(f"compare {models} -gpu 0 -iterations 3 -format json").json
    assert [run["settings"]["launch"] for run in report["runs"]] == ["eager", "eager"]
    assert [run["settings"]["iterations"] for run in report["runs"]] == [3, 3]
    assert all("kept cannot be" in run["settings"]["why_eager"] for run in report["runs"])
    assert report["comparisons"][0]["speedup"]


def test_a_race_of_launches_has_no_verdict_if_no_graph_ran(card, cli, write):
    line = f"compare -model {write(FILTERED)} -gpu 0 -iterations 3 -launch eager,graph"
    assert "graph ran eagerly, so it gets no verdict" in cli(line).out
    assert cli(f"{line} -fail-if-slower 5").status == 2


class TestTheSimulatorsRules:
    @pytest.fixture
    def device(self, card):
        opened = open_device(DeviceOptions(gpu=0))
        with opened.running():
            yield opened

    def test_nothing_runs_until_the_replay_which_has_the_arguments_of_the_capture(self, device):
        from layertime.backends.cuda.blas import Matrices

        a, out = (device.xp.asarray(np.full(4, 3, np.float32)) for _ in range(2))
        gemm = lambda: device.blas.gemm(Matrices(a, 2), Matrices(a, 2), Matrices(out, 2), (2, 2, 2))  # noqa: E731
        [replay] = device.capture([[gemm]])
        device.blas._scalars[:] = 100
        assert out.get().tolist() == [3] * 4
        replay()
        assert out.get().tolist() == [18] * 4

    def test_waiting_for_the_card_spoils_a_capture(self, device):
        def wait():
            device.xp.cuda.get_current_stream().synchronize()

        for call in (wait, device.bytes(4).get):
            with pytest.raises(CaptureError) as caught:
                device.capture([[lambda: None, call]])
            assert caught.value.call is call

    def test_the_default_stream_misses_the_graph(self, card, device):
        array = device.bytes(4)

        def on_the_default_stream():
            with device.xp.cuda.Stream.null:
                device.spoil(array)

        device.capture([[on_the_default_stream]])
        assert "missed the graph" in card.faults.pop()

    @pytest.mark.parametrize("how", ["was freed", "another array got"])
    def test_memory_must_stay(self, card, device, how):
        arrays = [device.bytes(4)]
        [replay] = device.capture([[lambda: device.spoil(arrays[0])]])
        arrays.clear()
        gc.collect(1)
        arrays.append(device.memory_limit() if how == "was freed" else device.bytes(4))
        replay()
        assert how in card.faults.pop()

    def test_cublas_needs_a_workspace(self, card, monkeypatch):
        monkeypatch.setattr(card.cublas, "set_workspace", lambda *_: None)
        with pytest.raises(RunError):
            captured(BLOCK)
        assert "would allocate" in card.faults[0]
        card.faults.clear()
