"""Runs a net with NaN in every array, except from its first declared use to its last."""

from unittest import mock

import numpy as np

from layertime.graph import packing
from layertime.layers.inputs import Constant, Input
from layertime.measure.sampler import Sampler
from layertime.measure.setup import set_up
from layertime.verify.net import verify_net
from tests.helpers import plan_of


def _lives(plan):
    """Those of inputs and outputs too, so that a net of one layer is a full test of it."""
    weights = [edge.diff for step in plan.steps for edge in step.tops if edge.loss_weight]
    with mock.patch.object(packing, "_lasting", lambda _: [*plan.given_diffs, *weights]):
        return packing.lifetimes(plan)


def results_of(net, poisoned=False):
    """Outputs, input gradients, and parameters with their gradients, after two iterations."""
    plan, device = net.plan, net.device
    restore, *calls = Sampler(net).calls()
    lives, last_values = _lives(plan) if poisoned else {}, {}

    def read(slot):
        return np.array(device.download(net.arrays[slot]))

    def write(slot, values):
        device.upload(net.arrays[slot], np.broadcast_to(values, slot.shape))

    with net.running():
        sources = [step for step in plan.steps if isinstance(step.layer, Input | Constant)]
        given = {edge.data: read(edge.data) for step in sources for edge in step.tops}
        for _ in range(2):
            restore()
            for moment, call in enumerate(calls):
                for slot in (slot for slot in lives if lives[slot][0] == moment):
                    write(slot, given.get(slot, np.nan))
                call()
                for slot in (slot for slot in lives if lives[slot][1] == moment):
                    last_values[slot] = read(slot)
                    write(slot, np.nan)
        slots = [edge.data for edge in plan.outputs] + [edge.diff for edge in plan.inputs]
        slots += [slot for weight in plan.weights() for slot in (weight.data, weight.diff)]
        for slot in {slot.owner for slot in slots} & last_values.keys() - plan.offsets.keys():
            write(slot, last_values[slot])
        return [read(slot) for slot in slots]


def assert_sharing_changes_nothing(text, options, tolerance=1e-9, **settings):
    shared = set_up(plan_of(text, share_arrays=True, **settings), options)
    private = set_up(plan_of(text, **settings), options)
    assert shared.gains == private.gains
    assert not (verify_net(shared).wrong or verify_net(private).wrong)  # both move their statistics
    assert_alike(results_of(shared, poisoned=True), results_of(private), tolerance)


def assert_alike(got, wanted, tolerance=1e-9):
    rounding = tolerance * max((np.abs(np.nan_to_num(a)).max() for a in wanted), default=0)
    for ours, theirs in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=rounding)
