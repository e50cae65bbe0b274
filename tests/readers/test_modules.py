"""A PyTorch module is read as it is. Capturing is slow, so each module shows several things."""

import copy
import dataclasses
import logging
import os
import threading

import numpy as np
import pytest

import layertime
from layertime.options.records import NetOptions
from layertime.readers.pytorch import open_module
from tests.helpers import assert_close
from tests.readers.pytorch_peer import (
    Model,
    assert_faithful,
    conv,
    forward,
    images,
    learned,
    nn,
    steps_of,
    torch,
)

F, checkpoint = nn.functional, torch.utils.checkpoint.checkpoint


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randomized(module):
    """So that no two parameters are equal, and running statistics are not the batch's."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            tensor.data.add_(torch.rand(tensor.shape) / 4)
    return module


def test_backward_ends_where_pytorchs_does():
    def run(m, x):
        x = m.frozen_later(m.adapter(m.frozen(x)))
        with torch.no_grad():
            taught = m.teacher(x)
        with torch.inference_mode():
            inferred = m.teacher(x).tanh()
        gated = x * x.detach().sigmoid() + F.conv2d(x, m.adapter.weight.detach())
        return m.probe(taught + inferred) + gated, m.head(m.cut(x).data), x.detach()

    parts = {name: conv(4, 4) for name in ("frozen", "frozen_later", "teacher", "probe", "cut")}
    module, x = Model(run, adapter=conv(4, 4, 1), head=conv(4, 2), **parts), images()
    for part in (module.frozen, module.frozen_later, module.probe.bias):
        part.requires_grad_(False)
    assert_faithful(layertime.from_torch(module, x), module, x)


def test_parameters_are_pytorchs_and_buffers_are_none():
    def run(m, x):
        x = m.group(m.act(m.norm(m.conv(m.group(x)))))
        x = F.conv2d(m.bare(m.fixed_norm(x)), m.filters) * m.gain + m.shift.view(-1, 1, 1) + m.table
        return m.one(x * torch.full((6,), 0.3))

    module = Model(
        run,
        group=nn.GroupNorm(2, 4),
        conv=conv(4, 4, bias=False),
        norm=nn.BatchNorm2d(4, momentum=None),
        act=nn.PReLU(4),
        fixed_norm=nn.BatchNorm2d(4).eval(),
        bare=nn.BatchNorm2d(4, affine=False, track_running_stats=False),
        filters=torch.randn(3, 4, 1, 1),
        table=torch.randn(6, 6),
        gain=learned(),
        shift=learned(3),
        one=nn.Linear(6, 1),
    )
    x = images().requires_grad_()
    randomized(module).one.bias.data.zero_()
    net = layertime.from_torch(module, x)
    assert_faithful(net, module, x)
    assert_close(net.blobs["input"].diff, x.grad, 1e-3)
    rows = layertime.time_net(net, 1).layers
    count = sum(parameter.numel() for parameter in module.parameters())
    assert sum(row.parameters - row.shared_parameters for row in rows) == count
    assert [row.type for row in rows].count("BatchNorm") == 3


def test_what_is_computed_from_parameters_is_timed_and_tied_weights_are_one():
    def run(m, words):
        x = torch.cat([m.token.expand(len(words), -1, -1), m.embed(words)], 1)
        x = m.normed(x + m.places(torch.arange(4))) @ (m.a @ m.b)
        return m.head(x), x @ m.project(m.queries).T, m.a.square().sum()

    module = Model(
        run,
        embed=nn.Embedding(7, 8),
        places=nn.Embedding(4, 8),
        token=learned(1, 1, 8),
        normed=nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
        a=learned(8, 2),
        b=learned(2, 8),
        queries=learned(5, 8),
        project=nn.Linear(8, 8),
        head=nn.Linear(8, 7, bias=False),
    )
    module.head.weight, words = module.embed.weight, torch.tensor([[1, 2, 6], [0, 2, 3]])
    net = layertime.from_torch(module, words)
    assert_faithful(net, module, words)
    assert layertime.inspect(net).batch == 2
    assert {"embed", "head", "project"} <= {step.module for step in steps_of(net) if step.weights}


def test_every_dropout_that_is_on_runs_and_no_other():
    def run(m, x):
        ones = torch.ones(40, 40)
        attended = F.scaled_dot_product_attention(0 * x, x, ones, dropout_p=0.5)
        return F.dropout(x, 0.25, m.training), m.channels(x), attended, m.off(x)

    module = Model(run, channels=nn.Dropout2d(0.5), off=nn.Dropout(0.5).eval())
    x = torch.ones(2, 100, 40, 40)
    single, channels, attended, off = forward(layertime.from_torch(module, x), x)
    assert np.unique(single) == pytest.approx([0, 1 / 0.75])
    assert (single == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert np.unique(channels) == pytest.approx([0, 2])
    assert not np.ptp(channels, axis=(2, 3)).any()
    assert (channels == 0).mean() == pytest.approx(0.5, abs=0.15)
    assert attended.std() == pytest.approx(run(module, x)[2].std().item(), rel=0.1)
    assert (off == 1).all()


def with_auxiliary_head():
    def run(m, x):
        x = m.body(x)
        return (m.head(x), m.auxiliary(x)) if m.training else m.head(x)

    body = nn.Sequential(conv(4, 4, bias=False), nn.BatchNorm2d(4))
    return randomized(Model(run, body=body, head=conv(4, 2), auxiliary=conv(4, 3)))


def test_a_net_is_captured_again_for_inference_from_the_module_as_it_was():
    module, x = with_auxiliary_head(), images()
    net, before = layertime.from_torch(module, x), copy.deepcopy(module)
    assert_faithful(net, module, x)
    module.head = conv(4, 9)
    module.body[0].weight.data.zero_()
    names = [layer.name for layer in layertime.inspect(net, inference=True).layers]
    assert names == ["input", "body.0", "body.1", "head"]
    again = layertime.Net(net._bound.plan.spec.source, layertime.TEST)
    assert_close(forward(again, x)[0], before.eval()(x).detach(), 1e-4)
    assert module.training and module.head.out_channels == 9 and not module.body[0].weight.any()


def test_a_module_in_eval_mode_stays_so_and_has_a_backward_unless_a_phase_is_stated():
    module, x = with_auxiliary_head().eval(), images()
    assert open_module(module, x).is_for_inference
    trained = layertime.from_torch(module, x, layertime.TRAIN)
    assert_faithful(trained, copy.deepcopy(module).train(), x)
    del module.auxiliary
    assert_faithful(layertime.from_torch(module, x), module, x)
    module.body[1].train()
    assert_faithful(layertime.from_torch(module, x), module, x)
    tested = layertime.from_torch(module, x, layertime.TEST)
    assert_close(forward(tested, x)[0], module.eval()(x).detach(), 1e-4)


class Meddler(nn.Module):
    def __init__(self, fails):
        super().__init__()
        self.body = nn.Sequential(nn.ReLU(True), nn.utils.spectral_norm(nn.Linear(6, 6)))
        self.norm, self.fails, self.lock = nn.BatchNorm2d(4), fails, threading.Lock()
        self.calls, self.seen = 0, {"shapes": []}
        self.register_buffer("total", torch.zeros(()))

    def train(self, mode=True):
        self.norm.requires_grad_(False).weight.data.mul_(2)
        return super().train(mode)

    def forward(self, x):
        print("called")
        self.calls, self.latest = self.calls + 1, x.shape
        self.seen["shapes"].append(x.shape)
        self.total += 1
        y = self.norm(self.body(x))
        if self.fails and y.sum() > 0:
            return -y
        return y


@pytest.mark.parametrize("fails", [False, True])
def test_the_module_is_left_as_it_was_and_nothing_is_printed(
    fails, capfd, caplog, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    module, x = Meddler(fails), images()
    module.eval()

    def state():
        tensors = [*module.parameters(), *module.buffers(), x]
        parts = [{name: id(value) for name, value in vars(p).items()} for p in module.modules()]
        values = [(id(t), t.tolist(), t.requires_grad, t._version) for t in tensors]
        return parts, values, repr(module.seen), torch.get_rng_state().tolist()

    before = state()
    if fails:
        with pytest.raises(layertime.InputError, match="depends on the data") as refusal:
            layertime.from_torch(module, x, layertime.TRAIN)
        assert "y.sum() > 0" in str(refusal.value)
        assert refusal.value.problems[0].place.file == __file__
    else:
        layertime.time_net(layertime.from_torch(module, x, layertime.TRAIN), 1)
    assert state() == before
    assert capfd.readouterr() == ("", "") and not os.listdir()
    assert not [record for record in caplog.records if record.levelno > logging.DEBUG]
    assert logging.root.manager.disable == logging.NOTSET


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)
    backward = staticmethod(lambda context, dy: -dy)


def clamping(m, x):
    m.conv.weight.data.clamp_(-0.1, 0.1)
    return m.conv(x)


@pytest.mark.parametrize(
    ("run", "cause", "line"),
    [
        (lambda m, x: checkpoint(m.conv, x, use_reentrant=False), "checkpointing", "checkpoint("),
        (lambda m, x: Reversal.apply(m.conv(x)), "autograd.Function", "x * 1"),
        (clamping, "writes into a parameter", "clamp_("),
        (lambda m, x: F.conv2d(x, *m.listed), "from elsewhere", "m.listed"),
    ],
)
def test_a_backward_that_cannot_be_captured_is_refused_but_not_its_forward(run, cause, line):
    module, x = Model(run, conv=conv(4, 4)), images()
    module.listed = [module.conv.weight]
    with torch.no_grad():  # which is the caller's mode, and not the module's
        reader = open_module(module, x)
        with pytest.raises(layertime.InputError, match=cause) as refusal:
            reader.spec_for(NetOptions())
    assert line in str(refusal.value)
    if run is not clamping:
        net = layertime.Net(reader, backward="none")
        assert_close(forward(net, x)[0], run(module, x).detach(), 1e-4)


def test_an_operator_that_cannot_be_exported_is_named_with_its_line():
    class Singular(nn.Module):
        def forward(self, x):
            return torch.linalg.svdvals(x)

    with pytest.raises(layertime.InputError, match=r"no aten\._linalg_svd.*svdvals\(x\)"):
        layertime.from_torch(Singular(), images())


@pytest.mark.filterwarnings("ignore")
def test_quantised_and_scripted_modules_are_refused():
    by_hand = Model(None, weight=torch.ones(4, 4, dtype=torch.int8))
    dynamic = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 6)))
    static = nn.Sequential(torch.ao.nn.quantized.Conv2d(4, 4, 1))
    for module in (by_hand, dynamic, static):
        with pytest.raises(layertime.InputError, match="quantised"):
            layertime.from_torch(module, images(), layertime.TEST)
    with pytest.raises(layertime.InputError, match="TorchScript"):
        layertime.from_torch(torch.jit.script(conv(4, 4)), images())


@dataclasses.dataclass
class Pair:
    first: object
    rest: object = None


class TwoCameras(nn.Module):
    def forward(self, rgb, depth=None, gain=1):
        if depth is None:
            rgb, depth = rgb["rgb"], rgb["depth"]
        return Pair(gain * rgb - depth, {"none": None, "depth": [2 * depth]})


@pytest.mark.parametrize(
    ("example", "names", "gain"),
    [
        (lambda a, b: (a, b, 3), ["input0", "input1"], 3),
        (lambda a, b: {"depth": b, "gain": 2, "rgb": a}, ["rgb", "depth"], 2),
        (lambda a, b: {"rgb": a, "depth": b, "name": "left"}, ["rgb", "depth"], 1),
        (lambda a, b: ({"rgb": a, "depth": b},), ["rgb", "depth"], 1),
    ],
)
def test_examples_and_outputs_may_be_nested(example, names, gain):
    net = layertime.from_torch(TwoCameras(), example(torch.ones(1, 2), torch.ones(1, 2)))
    found = net.forward(**dict(zip(names, ([[5, 5]], [[1, 2]]), strict=True)))
    assert found["output"].tolist() == [[5 * gain - 1, 5 * gain - 2]]
    assert found["output1"].tolist() == [[2, 4]]


def test_a_tensor_that_the_example_hides_is_refused():
    with pytest.raises(layertime.InputError, match="must be a tensor"):
        layertime.from_torch(TwoCameras(), (images(), Pair(images())))


def test_batch_and_shape_capture_the_module_at_those_sizes():
    module = Model(lambda m, x: m.conv(x).flatten(2) / x.numel(), conv=conv(4, 2))
    net = layertime.from_torch(module, images(), batch=3, shape={"input": (1, 4, 5, 7)})
    assert_faithful(net, module, torch.randn(3, 4, 5, 7))
    with pytest.raises(layertime.InputError) as refusal:
        layertime.inspect(net, shape={"input": (1, 4, 5, 7), "data": (1,)})
    assert refusal.value.problems[0].kind.name == "NO_SUCH_INPUT"


def test_the_batch_of_a_sequence_is_second_and_a_lone_image_has_none():
    layer = randomized(nn.TransformerEncoderLayer(8, 2, 16, dropout=0))
    net = layertime.from_torch(layer, torch.randn(5, 3, 8), batch=4)
    assert_faithful(net, layer, torch.randn(5, 4, 8))
    assert (layertime.inspect(net).batch, layertime.inspect(net).batch_axis) == (4, 1)
    with pytest.raises(layertime.InputError, match="one image"):
        layertime.from_torch(conv(4, 2), torch.randn(4, 6, 6), batch=2)


def test_each_layer_has_its_modules_path():
    block = Model(lambda m, x: x + m.norm(m.conv(x)), conv=conv(4, 4), norm=nn.BatchNorm2d(4))
    module = Model(
        lambda m, x: m.layer1(m.stem(x)).flatten(1), stem=conv(4, 4), layer1=nn.Sequential(block)
    )
    net = layertime.from_torch(module.eval(), images(), backward="none", fuse=True)
    assert [(step.type, step.module) for step in steps_of(net)] == [
        ("Input", "input"),
        ("Convolution", "stem"),
        ("Split", "stem"),
        ("Convolution+BatchNorm+Eltwise", "layer1.0.conv"),
        ("Flatten", ""),
    ]


def test_a_loss_inside_the_module_is_pytorchs():
    def run(m, x, filters, labels):
        scores = F.conv2d(m.conv(x), filters)
        return (
            F.cross_entropy(scores.mean((2, 3)), labels[:, 0, 0]),
            F.cross_entropy(scores, labels, m.weights, ignore_index=1, label_smoothing=0.2),
            F.cross_entropy(scores, x.softmax(1), reduction="none"),
            F.nll_loss(scores, labels, reduction="sum"),
        )

    module = Model(run, conv=conv(4, 4), weights=torch.rand(4))
    example = images(), torch.randn(4, 4, 1, 1), torch.randint(4, (2, 6, 6))
    net = layertime.from_torch(module, example)
    assert layertime.time_net(net, 1).net.batch == 2
    assert_faithful(net, module, *example)


def test_recurrent_layers_and_computed_filters_keep_their_parameters():
    def run(m, x):
        return m.gru(m.lstm(m.conv(x).transpose(1, 2))[0])[0]

    module = Model(
        run,
        conv=nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3)),
        lstm=nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True),
        gru=nn.GRU(10, 3, batch_first=True).requires_grad_(False),
    )
    x = torch.randn(2, 4, 6)
    net = layertime.from_torch(module, x)
    assert_close(forward(net, x)[0], module(x).detach(), 1e-4)
    found = layertime.inspect(net)
    assert found.parameters == sum(parameter.numel() for parameter in module.parameters())
    learning = {row.name: row.parameter_gradient for row in found.layers}
    assert learning["lstm"] and not learning["gru"]
    net.backward(output=np.ones((2, 4, 3)))
    module(x).sum().backward()
    gain = module.conv.parametrizations.weight.original0
    [blob] = [b for blobs in net.params.values() for b in blobs if b.shape == gain.shape]
    assert_close(blob.diff, gain.grad, 1e-3)


def test_masked_attention_and_einsum():
    def run(m, x, keep):
        q, k, v = m.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return (
            F.scaled_dot_product_attention(q, k, v, keep[:, None, None] > 0),
            F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True),
            F.scaled_dot_product_attention(q[:, 0], k[:, 0], v[:, 0], m.bias, scale=0.3),
            torch.einsum("ntc,dc->ndt", q[:, 1], m.mix),
        )

    module = Model(run, qkv=nn.Linear(6, 24), bias=learned(5, 5), mix=learned(3, 4))
    example = torch.randn(2, 5, 6), torch.tensor([[1.0, 1, 1, 0, 0], [0, 0, 0, 0, 0]])
    assert_faithful(layertime.from_torch(module, example), module, *example)
