"""-runtime pytorch, with the real one, and modules under either runtime."""

import copy
import os
from functools import partial

import numpy as np
import pytest

import layertime
from layertime.measure.setup import set_up
from layertime.options.records import DeviceOptions
from layertime.runtimes.translation import translate
from tests.helpers import FORCE, SMALL_CAFFENET, assert_close, plan_of
from tests.runtimes.translating import translated_cases

if not os.environ.get("LAYERTIME_TEST_ALL"):
    pytest.importorskip("torch")

import torch
from torch import nn

from layertime.runtimes import pytorch
from layertime.runtimes.torch_operators import TranslatedModule
from tests.fake_time import FakeClock

TORCH = {"runtime": "pytorch", "iterations": 2, "threads": 1}
X = torch.randn(2, 3, 8, 8)


@pytest.fixture
def clock(monkeypatch):
    """Only a planted sleep takes any time."""
    monkeypatch.setattr(pytorch, "perf_counter", fake := FakeClock())
    return fake


def sleeper(clock, forward_ms, backward_ms):
    class Sleep(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            clock.spend(forward_ms)
            return x * 2

        @staticmethod
        def backward(_, dy):
            clock.spend(backward_ms)
            return dy * 2

    return Sleep.apply


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    def __init__(self, inside=lambda x: x, before=lambda x: x):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)
        self.relu, self.inside, self.before = nn.ReLU(inplace=True), Calls(inside), before

    def forward(self, x):
        y = self.relu(self.norm(self.conv(x)))
        return self.relu(self.inside(self.before(y)) + x)


def test_a_planted_sleep_is_found_in_its_row_alone(clock):
    module = nn.Sequential(Block(), Block(sleeper(clock, 30, 50), sleeper(clock, 7, 11)))
    result = layertime.time(module, example=X, **TORCH)
    times = {x.module: (x.forward.mean_ms, x.backward.mean_ms) for x in result.layers if x.mean_ms}
    assert times == {"1.inside": pytest.approx((30, 50)), "1": pytest.approx((7, 11))}
    assert (1e3 * result.forward_s, 1e3 * result.backward_s) == pytest.approx((2 * 37, 2 * 61))
    assert [x.type for x in result.layers if x.module == "0.relu"] == ["ReLU", "ReLU", "Split"]
    [conv] = [x for x in result.layers if x.module == "1.conv"]
    assert conv.engine == "pytorch" and conv.forward.flops >= 2 * 2 * 64 * 3 * 27


def test_totals_come_from_passes_with_no_hooks(clock):
    def slowed_by_hooks(x):
        clock.spend(5 + 100 * len(module._forward_hooks))
        return x * 2

    module = Calls(slowed_by_hooks)
    result = layertime.time(module, example=X, **TORCH, inference=True)
    assert result.mean_ms == pytest.approx(5)
    assert sum(x.mean_ms for x in result.layers) == pytest.approx(105)
    assert "a gap of -100.000 ms" in str(result)


def test_what_cannot_be_captured_runs_without_flops(clock):
    def branches(x):
        clock.spend(9)
        return x if x.sum() > 0 else -x

    result = layertime.time(Block(branches), example=X, **TORCH, batch_axis=0, batch=4)
    rows = {x.module: x for x in result.layers}
    assert rows["inside"].mean_ms == pytest.approx(9) and rows["conv"].forward.flops is None
    assert result.net.batch == 4 and "depends on the data" in result.notes[0]


@pytest.mark.parametrize("stop", [None, KeyboardInterrupt, ValueError])
def test_the_module_stays_as_it_was(stop, capfd):
    calls = []

    def stops(x):
        calls.append(x.sum().item())  # which spares the test a capture
        if stop and len(calls) == 5:
            raise stop
        return x

    module = Block(stops)
    module.norm.register_forward_hook(lambda *_: None)
    module.conv.weight.grad = torch.ones_like(module.conv.weight)
    module.relu.eval()
    state, random, threads = (
        copy.deepcopy(module.state_dict()),
        torch.get_rng_state(),
        torch.get_num_threads(),
    )
    try:
        layertime.time(module, example=X, **TORCH)
    except (KeyboardInterrupt, layertime.InputError):
        assert stop
    assert len(calls) >= 5 and capfd.readouterr() == ("", "")
    assert all(torch.equal(state[name], now) for name, now in module.state_dict().items())
    assert (module.conv.weight.grad == 1).all() and module.conv.bias.grad is None
    assert [name for name, part in module.named_modules() if not part.training] == ["relu"]
    assert sum(len(p._forward_hooks) + len(p._forward_pre_hooks) for p in module.modules()) == 1
    assert torch.equal(random, torch.get_rng_state()) and threads == torch.get_num_threads()


def test_threads_batch_and_mode_reach_it():
    seen = set()

    def notes(x):
        if type(x) is torch.Tensor:  # and not the capture's stand-in
            seen.add((torch.get_num_threads(), len(x), x.requires_grad, module.norm.training))
        return x

    module = Block(notes)
    layertime.time(module, example=X, **TORCH | {"threads": 3}, batch=5, inference=True)
    assert seen == {(3, 5, False, False)}


def test_one_module_races_in_all_three():
    runtimes = ["layertime", "pytorch", "onnxruntime"]
    race = layertime.compare(Block().eval(), example=X, runtime=runtimes, iterations=3)
    assert race.labels == [run.settings.runtime for run in race.runs] == runtimes
    assert not any(run.settings.translated for run in race.runs)
    assert all(pair.low for pair in race.comparisons) and not race.comparisons[0].nets_differ
    assert "conv" in {x.module for x in race.runs[2].layers if x.mean_ms}
    # The exporter has folded its BatchNorm away, yet it is the same net, also when saved.
    assert not any(pair.nets_differ for pair in layertime.compare(*race.runs).comparisons)


def test_translations_give_our_outputs_and_run_backward():
    results = [each.result([each.sample()]) for _, each in translated_cases("pytorch")]
    assert len(results) > 150
    for layer in (x for result in results for x in result.layers if x.type == "Convolution"):
        assert layer.forward.mean_ms and (layer.backward is None or layer.backward.mean_ms)


def test_a_translation_computes_the_gradients_that_we_do():
    text = SMALL_CAFFENET.replace('"Dropout"', '"TanH"')
    frozen = text.replace("stride: 2 }", "stride: 2 } param { lr_mult: 0 } param { lr_mult: 0 }", 1)
    for each, count in ((FORCE + text, 8), (frozen, 6)):
        net = set_up(plan_of(each), DeviceOptions())
        translation, [edge] = translate(net, "pytorch"), net.plan.outputs
        dy = net.arrays[edge.diff]
        dy[...] = np.random.default_rng(0).random(dy.shape)
        module = TranslatedModule(translation)
        module(*map(torch.from_numpy, translation.inputs.values()))[0].backward(torch.tensor(dy))
        net.forward()
        net.backward()
        ours = [diff for t in net.tensors for diff in t.param_diffs if diff is not None]
        assert len(ours) == count
        for want, param in zip(ours, module.parameters(), strict=True):
            assert_close(param.grad, want, 1e-3)


def test_a_gpu_is_never_a_silent_cpu():
    with pytest.raises(layertime.RunError, match="finds no GPU"):
        pytorch.device_for(DeviceOptions(runtime="pytorch", gpu=torch.cuda.device_count()))


def test_a_row_has_the_layers_whose_time_it_has():
    """Attention never calls its projections, and one part here has two names."""

    class Attends(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = self.again = nn.Linear(8, 8)
            self.attention = nn.MultiheadAttention(8, 2)

        def forward(self, x):
            y = self.again(self.first(x).sin())
            return self.attention(y, y, y)[0]

    result = layertime.time(Attends().eval(), example=X[0], **TORCH)
    rows = [x for x in result.layers if "InnerProduct" in x.type]
    assert [x.module for x in rows] == ["first", "first", "attention"]
    assert rows[2].name == "attention" and "attention.out_proj" in rows[2].members
    assert all(x.mean_ms for x in rows) and rows[2].forward.flops > 2 * 24 * 8 * 32


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_users_choice_of_tf32_stays(request, device):
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with pytorch._settings(torch.device(device), 1, "fp32"):
        assert {matmul.fp32_precision, conv.fp32_precision} == {
            "tf32" if device == "cpu" else "ieee"
        }
    layertime.time("lenet", batch=1, **TORCH)
    assert matmul.fp32_precision == conv.fp32_precision == "tf32"


def test_an_export_takes_any_inputs():
    class Correlates(nn.Module):
        def forward(self, x, filters):
            return nn.functional.conv2d(x, filters)

    ort = TORCH | {"runtime": "onnxruntime"}
    result = layertime.time(Correlates().eval(), example=(X, X + 1), **ort)
    assert [x.shape for x in result.layers if x.type == "Convolution"] == [[2, 2, 1, 1]]
    with pytest.raises(layertime.InputError, match="ONNX Runtime cannot run"):
        layertime.time(nn.Conv2d(3, 3, 1).bfloat16().eval(), example=X.bfloat16(), **ort)


@pytest.mark.slow
def test_repeats_are_quiet_or_say_how_to_send_a_module(capfd, monkeypatch):
    result = layertime.time(nn.Conv2d(3, 3, 1), example=X, **TORCH, repeats=2)
    assert len(result.processes) == 2 and capfd.readouterr() == ("", "")
    script = type("Script", (nn.ReLU,), {"__module__": "__main__"})
    monkeypatch.setattr("__main__.Script", script, raising=False)
    with pytest.raises(layertime.InputError, match="a file that they can import"):
        layertime.time(script(), example=X, **TORCH, repeats=2)


@pytest.mark.filterwarnings("ignore")  # PyTorch's, that its tools for this are moving
def test_what_is_not_captured_keeps_its_precision():
    branches = Calls(lambda x: x if x.sum() > 0 else -x)
    assert layertime.time(branches, example=X.half(), **TORCH).settings.precision == "fp16"
    quantised = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)).eval())
    result = layertime.time(quantised, example=X, **TORCH)
    assert result.settings.precision == "int8" and result.layers[1].mean_ms
