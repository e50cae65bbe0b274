"""A plug-in on the card's memory and timeline. NumPy stands in for CuPy's own kernels."""

from dataclasses import replace

import numpy as np

import layertime
from layertime.plugins.kernels import PluginConvolution
from tests.helpers import assert_close, conv, inputs
from tests.simulator.plain_layers import ARRAYS


def test_its_stages_are_timed_by_events(card, plugins, make_net, monkeypatch):
    def forward(x, w, conv):
        with layertime.stage("gemm"):
            return np.einsum("nchw,fc->nfhw", x, w[:, :, 0, 0])

    def on_host(kernel, t, run=PluginConvolution.forward):
        views = {name: [card.view(a) for a in getattr(t, name)] for name in ARRAYS}
        with monkeypatch.context() as patch:
            patch.setattr(kernel.device, "download", np.asarray)
            run(kernel, replace(t, xp=np, **views))

    monkeypatch.setattr(PluginConvolution, "forward", on_host)
    layertime.register_engine("mine", forward)
    text = inputs(x=(2, 3, 4, 5)) + conv("x", "y", "num_output: 4 kernel_size: 1")
    net = make_net(text, gpu=0, conv="mine", layout="nhwc")
    assert_close(card.view(net.forward()["y"]), make_net(text).forward()["y"])
    result = layertime.time_net(net, iterations=2)
    timed = result.layers[-1]
    assert timed.engine == "mine" and not result.wrong_layers
    assert set(timed.forward.stages_ms) == {"gemm", "other", "bias"}
    assert "weight_gemm" in timed.backward.stages_ms
