"""Comparisons between runs of different batches."""

import json

import pytest

import layertime
from layertime.results.comparison import Comparison
from layertime.saved.json_form import to_json
from tests.helpers import conv, inputs, layer, result_of

THRICE = {"iterations": 3, "warmup": 0}


def net(batch, more=""):
    return inputs(x=(batch, 3, 4, 4)) + conv("x", "y") + more


def batches(race):
    return [run.net.batch for run in race.runs]


def pinned(batch):
    shape = f"reshape_param {{ shape {{ dim: [{batch}, 64] }} }}"
    return net(
        batch, layer("Reshape", "y", f"flat{batch}", shape) + layer("TanH", "y", "t") * (batch > 2)
    )


def test_models_race_at_the_first_batch_that_suits_all():
    assert batches(layertime.compare(net(2), net(16), **THRICE)) == [2, 2]
    assert batches(layertime.compare(net(2), pinned(4), **THRICE)) == [4, 4]


def test_if_none_does_there_is_no_verdict():
    race = layertime.compare(pinned(2), pinned(4), **THRICE)
    [pair] = race.comparisons
    assert {pair.speedup, pair.forward.speedup, *(x.speedup.speedup for x in pair.layers)} == {None}
    assert "have the batches 2 and 4" in str(race)


def test_copies_of_a_model_that_cannot_share_a_batch_are_refused():
    with pytest.raises(layertime.InputError, match="none of those suits them all"):
        layertime.compare(pinned(3), pinned(4), **THRICE)


def test_one_model_may_race_itself_at_another_batch():
    race = layertime.compare(layertime.Net(net(2)), layertime.Net(net(2), batch=4), **THRICE)
    assert batches(race) == [2, 4] and race.comparisons[0].speedup


def test_saved_runs_of_two_batches_compare_only_if_of_one_model():
    old, same = result_of({"a": [1.0] * 3}), result_of({"a": [1.0] * 3}, batch=20)
    other = result_of({"a": [1.0] * 3, "b": [1.0] * 3}, batch=20)
    speedups = [pair.speedup for pair in layertime.compare(old, same, other).comparisons]
    assert speedups == [pytest.approx(2), None]


@pytest.mark.parametrize("batch", [8, None])
def test_an_old_run_that_counted_another_axis_did_the_same_work(write, batch):
    new = result_of({"a": [1.0] * 3})
    old = to_json(new)
    del old["net"]["batch_axis"]
    new.net.batch, new.net.batch_axis = batch, batch and 1
    [pair] = layertime.compare(write(json.dumps(old), "old.json"), new).comparisons
    assert pair.speedup == pytest.approx(1) and not pair.other_work


@pytest.mark.parametrize("order", [1, -1])
def test_a_recounted_batch_gives_both_runs_their_rates(order):
    old, new = (result_of({"a": [1.0] * 3}) for _ in range(2))
    new.net.batch, new.net.batch_axis = 8, 1
    race = Comparison(labels=["a", "b"], runs=[old, new][::order])
    assert [run.forward_images_per_s for run in race.runs] == pytest.approx([8000, 8000])
    assert race.comparisons[0].speedup == 1 and old.net.batch == 10
