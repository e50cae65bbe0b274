"""A live race under -fail-if-slower, on samples whose true ratio is known."""

import json

import numpy as np
import pytest

from layertime.backends.device import Profile
from layertime.errors import InputError
from layertime.measure.sampler import Sampler
from layertime.measure.schedule import GATE_LOOKS, Schedule
from layertime.results import statistics
from layertime.results.comparison import Comparison
from layertime.results.gate import Gate
from layertime.results.statistics import speedup
from tests.helpers import result_of

RACE = "compare -model small.prototxt -batch 1 -conv im2col,auto -fail-if-slower 10 -output r.json"


def iteration(seconds, calls=0):
    return tuple(Profile(seconds, [seconds] * calls, [{}] * calls) for _ in range(2))


@pytest.fixture
def race(cli, small, monkeypatch):
    def run(slowdown, noise, flags=""):
        random = np.random.default_rng(0)

        def sample(sampler):
            factor = slowdown if sampler.net.device.options.conv == "auto" else 1
            return iteration(factor * random.lognormal(0, noise), len(sampler.net.kernels))

        monkeypatch.setattr(Sampler, "sample", sample)
        monkeypatch.setattr(Sampler, "settle", lambda _: None)
        done = cli(f"{RACE} {flags}")
        with open("r.json", encoding="utf-8") as file:
            saved = json.load(file)
        assert cli("compare r.json -fail-if-slower 10").status == done.status
        return done, saved["runs"][0]["settings"]["iterations"], saved

    return run


@pytest.mark.parametrize(("slowdown", "status"), [(1, 0), (1.25, 1)])
def test_it_samples_until_it_can_tell(race, slowdown, status):
    (quiet, few, _), (noisy, many, saved) = race(slowdown, 0.01), race(slowdown, 0.3)
    assert (quiet.status, noisy.status, few) == (status, status, 16) and many in GATE_LOOKS[1:]
    totals = [run["totals"]["forward_samples_ms"] for run in saved["runs"]]
    assert saved["comparisons"][0]["low"] < speedup(*totals, paired=True).low - 0.01


def test_a_stated_count_is_exact_and_the_time_limit_ends_the_rest(race):
    done, count, _ = race(1, 0.3, "-iterations 5")
    assert (done.status, count) == (2, 5) and "more -iterations" in done.err
    done, count, _ = race(1, 0.3, "-time-limit 1e-9")
    assert (done.status, count) == (2, 3) and "Raise -time-limit" in done.err


def test_repeated_looks_do_not_raise_the_rate_of_false_answers():
    """The slowdown is exactly the limit, so that either answer is false."""
    random, gate, answers = np.random.default_rng(0), Gate(10), []
    schedule = Schedule(gate)
    for _ in range(300):
        times = random.lognormal(0, 0.1, (2, 512)) * [[1], [1.1]]
        both = [[iteration(seconds) for seconds in own] for own in times.tolist()]
        ends = (n for n in GATE_LOOKS[:6] if schedule.gate_can_tell([own[:n] for own in both]))
        count = next(ends, 512)
        tests = statistics.tests_for_look(schedule.looks(count))
        answers.append(gate.passes(speedup(*times[:, :count].tolist(), paired=True, tests=tests)))
    assert 0 < len(answers) - answers.count(None) <= 0.06 * len(answers)


def enforce(old, new, percent=900):
    Gate(percent).enforce(Comparison(labels=["old", "new"], runs=[old, new]))


def test_a_stall_in_the_baseline_settles_nothing_and_hides_no_slowdown():
    old, new = [3000.0] + [4.0] * 15, [8.0] * 16
    assert not Schedule(Gate(10)).gate_can_tell([list(map(iteration, own)) for own in (old, new)])
    with pytest.raises(InputError, match="cannot judge"):
        enforce(result_of({"a": old}), result_of({"a": new}), 10)


@pytest.mark.parametrize("flops", [0, None])
def test_another_phase_passes_only_if_the_work_is_shown_to_be_the_same(flops):
    old, new = (result_of({"a": [1.0] * 3}, phase=phase) for phase in ("TRAIN", "TEST"))
    enforce(old, new)
    new.layers[0].forward.flops = flops
    with pytest.raises(InputError, match="one -phase"):
        enforce(old, new)


def test_against_an_export_the_remedy_names_the_flags():
    trained = result_of({"a": [1.0] * 3})
    export = result_of({"a": [1.0] * 3}, backward=0, gradients="none", phase="TEST")
    export.net.exported_for_inference = True
    with pytest.raises(InputError, match="time old again with -inference, or new with -backward"):
        enforce(trained, export)
    with pytest.raises(InputError, match="time new again with -inference, or old with -backward"):
        enforce(export, trained)
