"""A plug-in on the card's memory and timeline. NumPy stands in for CuPy's own kernels."""

from dataclasses import replace

import numpy as np
import pytest

import layertime
from layertime.plugins.kernels import PluginConvolution
from layertime.verify.reference import agreement_of
from tests.helpers import assert_close, conv, inputs


@pytest.fixture(autouse=True)
def _called_on_the_host(card, plugins, monkeypatch):
    def on_host(kernel, t, function, inputs, targets, *rest, call=PluginConvolution.call):
        inputs = {name: card.view(array) for name, array in inputs.items()}
        targets = {name: (shape, card.view(array)) for name, (shape, array) in targets.items()}
        with monkeypatch.context() as patch:
            patch.setattr(kernel.device, "download", np.asarray)
            call(kernel, replace(t, xp=np), function, inputs, targets, *rest)

    monkeypatch.setattr(PluginConvolution, "call", on_host)


def test_its_stages_are_timed_by_events(card, make_net):
    def forward(x, w, conv):
        with layertime.stage("gemm"):
            return np.einsum("nchw,fc->nfhw", x, w[:, :, 0, 0])

    layertime.register_engine("mine", forward)
    text = inputs(x=(2, 3, 4, 5)) + conv("x", "y", "num_output: 4 kernel_size: 1")
    net = make_net(text, gpu=0, conv="mine", layout="nhwc")
    assert_close(card.view(net.forward()["y"]), make_net(text).forward()["y"])
    result = layertime.time_net(net, iterations=2)
    timed = result.layers[-1]
    assert timed.engine == "mine" and not result.wrong_layers
    assert set(timed.forward.stages_ms) == {"gemm", "other", "bias"}
    assert "weight_gemm" in timed.backward.stages_ms
    assert result.settings.launch == "eager" and result.settings.why_eager.startswith("y calls a")


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_the_cards_own_kernels_do_its_bias(card, make_net, monkeypatch, layout):
    monkeypatch.setattr(
        "layertime.verify.net.check_engine", lambda plan, kernel, t: agreement_of(kernel, 0)
    )
    layertime.register_engine(
        "mine",
        lambda x, w, conv: np.zeros(conv.output_shape),
        lambda x, w, dy, conv: (0 * x, 0 * w),
    )
    text = inputs(x=(2, 3, 4, 5)) + conv("x", "y", "num_output: 4 kernel_size: 1")
    net = make_net(text, gpu=0, conv="mine", layout=layout)
    bias, dy = net.params["y"][1], np.arange(160.0).reshape(2, 4, 4, 5)
    card.view(bias.data)[...] = 1, 2, 3, 4
    assert (card.view(net.forward()["y"]) == np.reshape([1, 2, 3, 4], (4, 1, 1))).all()
    net.backward(y=dy)
    assert_close(card.view(bias.diff), dy.sum((0, 2, 3)))
