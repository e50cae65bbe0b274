"""The seed fixes weights and outputs, whichever thread takes which piece."""

import random

import numpy as np
import pytest

from layertime.backends.cpu.threads import ThreadPool, Worker
from tests.backends.cpu.agreeing import shrunk
from tests.helpers import conv, dense, inputs, layer

NET = (
    inputs(x=(3, 5, 11, 13))
    + conv("x", "a")
    + layer("Dropout", "a", "dropped")
    + layer("BatchNorm", "dropped", "normal")
    + conv("normal", "up", "num_output: 3 kernel_size: 7 pad: 1", kind="Deconvolution")
    + layer("Pooling", "up", "pooled", "pooling_param { pool: STOCHASTIC kernel_size: 2 }")
    + dense("pooled", "y", 9)
)


def deal_at_random(monkeypatch, seed):
    """Pieces go to any worker, in any order, as threads might take them."""
    chance = random.Random(seed)

    def run(self, task, pieces):
        workers = [Worker(index) for index in range(min(self.size, len(pieces)))]
        for piece in chance.sample(list(pieces), len(pieces)):
            task(chance.choice(workers), piece)

    monkeypatch.setattr(ThreadPool, "run", run)


def weights_of(net):
    return [blob.data.tobytes() for name in ("a", "up", "y") for blob in net.params[name]]


@pytest.mark.parametrize("engine", ["im2col", "dft"])
def test_outputs_do_not_depend_on_which_thread_took_a_piece(make_net, monkeypatch, engine):
    seen = []
    for seed in range(4):
        deal_at_random(monkeypatch, seed)
        with shrunk(4096):
            net = make_net(NET, threads=3, conv=engine)
            net.forward()
        seen.append([*weights_of(net), *(blob.data.tobytes() for blob in net.blobs.values())])
    assert all(each == seen[0] for each in seen)


def test_weights_and_masks_do_not_depend_on_threads_or_engine(make_net):
    with shrunk(4096):
        nets = [
            make_net(NET, threads=threads, conv=engine)
            for threads, engine in ((1, "im2col"), (2, "winograd"), (7, "dft"))
        ]
    masks = [net.blobs["dropped"].data == 0 for net in nets]
    assert all(weights_of(net) == weights_of(nets[0]) for net in nets)
    assert all(np.array_equal(mask, masks[0]) for mask in masks)
    assert not np.array_equal(make_net(NET, seed=1).blobs["dropped"].data == 0, masks[0])
