"""With no -iterations, a run stops at its time limit, and a race once its verdicts are settled."""

import json
from collections import Counter
from functools import partialmethod

import numpy as np
import pytest

import layertime
from layertime.api.listeners import Listener
from layertime.backends.device import Profile
from layertime.measure.sampler import Sampler
from layertime.measure.schedule import RACE_LOOKS, Race, Schedule
from layertime.results import statistics
from layertime.results.repeats import joined
from layertime.results.statistics import speedup
from tests.fake_time import FakeClock, fix_ceilings
from tests.helpers import result_of

MODEL = "-model small.prototxt -batch 2"


def iteration(seconds, calls=0):
    return tuple(Profile(seconds / 2, [seconds / 2] * calls, [{}] * calls) for _ in range(2))


@pytest.fixture
def takes(cli, small, monkeypatch):
    """Sets the seconds of an iteration of two images, by engine."""
    clock = FakeClock()
    monkeypatch.setattr(Schedule, "__init__", partialmethod(Schedule.__init__, clock=clock))
    monkeypatch.setattr(Sampler, "settle", lambda _: None)
    fix_ceilings(monkeypatch)

    def set_times(noise=0.0, **seconds):
        random = np.random.default_rng(0)

        def sample(sampler):
            net = sampler.net
            spent = seconds[net.device.options.conv or "im2col"] * net.plan.batch / 2
            spent *= random.lognormal(0, noise)
            clock.spend(1e3 * spent)
            return iteration(spent, len(net.kernels))

        monkeypatch.setattr(Sampler, "sample", sample)

    return set_times


def end_of(run):
    return tuple(run["settings"][key] for key in ("iterations", "iterations_planned", "stopped_by"))


@pytest.mark.parametrize(
    ("seconds", "flags", "end"),
    [
        (1, "", (50, None, "")),
        (7, "", (8, 50, "time limit")),  # a ninth would end after 63 s
        (7, "-time-limit 100", (14, 50, "time limit")),
        (100, "", (3, 50, "time limit")),
        (7, "-iterations 50 -time-limit 1", (50, None, "")),
        (7, "-output run.log", (50, None, "")),
    ],
)
def test_only_the_default_count_yields_to_the_limit(cli, takes, tmp_path, seconds, flags, end):
    takes(im2col=seconds)
    done = cli(f"time {MODEL} {flags} -output run.json")
    assert end_of(json.loads((tmp_path / "run.json").read_text())) == end
    assert f"{2 * end[0]} / (Tf + Tb)" in done.out and "warning" not in done.err


def test_caffes_format_and_time_net_keep_their_50(cli, takes, small):
    takes(im2col=7)
    assert "Testing for 50 iterations" in cli(f"time {MODEL} -format caffe").err
    assert layertime.time_net(layertime.Net(small, batch=2)).settings.iterations == 50
    assert layertime.time(small, batch=2).settings.iterations == 8


@pytest.mark.parametrize(("seconds", "percents"), [(1, range(0, 100, 2)), (15, [0, 25, 50, 75])])
def test_the_bar_follows_the_nearer_end(takes, small, monkeypatch, seconds, percents):
    seen = []
    monkeypatch.setattr(Listener, "progress", lambda _, *said: seen.append(said))
    takes(im2col=seconds)
    layertime.time(small, batch=2)
    shown = [100 * done / total for task, done, total in seen if task == "timing"]
    assert shown == pytest.approx(list(percents), abs=1)


def test_one_process_that_was_cut_short_marks_the_repeats():
    runs = [result_of({"a": [1.0] * count}) for count in (50, 40)]
    runs[1].settings.iterations_planned, runs[1].settings.stopped_by = 50, "time limit"
    for run in runs:
        run.ceiling_samples = [run.ceilings]
    assert end_of({"settings": vars(joined(runs).settings)}) == (90, 50, "time limit")


@pytest.mark.parametrize(
    ("dft", "noise", "end", "looks", "verdict"),
    [
        (0.05, 0.03, (10, 50, "verdicts"), 3, "faster"),
        (0.1, 0.01, (10, 50, "verdicts"), 3, "same"),
        (0.1, 0.045, (25, 50, "verdicts"), 2, "same"),
        (0.1, 0.3, (50, None, ""), 1, "unknown"),
        (8, 0.01, (7, 50, "time limit"), 1, "slower"),
    ],
)
def test_a_race_stops_and_its_intervals_allow_for_that(cli, takes, dft, noise, end, looks, verdict):
    takes(noise, im2col=0.1, dft=dft)
    cli(f"compare {MODEL} -conv im2col,dft -output race.json")
    saved = cli("report race.json -format json").json
    [pair], runs = saved["comparisons"], layertime.report("race.json").runs
    assert (end_of(saved["runs"][1]), saved["looks"], pair["verdict"]) == (end, looks, verdict)
    tests, layers = statistics.tests_for_look(looks), pair["layers"]
    whole = speedup(*(run.samples_ms for run in runs), paired=True, tests=tests)
    last = speedup(*(run.layers[-1].samples_ms for run in runs), True, tests * len(layers))
    assert (pair["low"], layers[-1]["low"]) == pytest.approx((whole.low, last.low))


@pytest.mark.parametrize(
    ("flags", "count", "looks"), [("", 7, 1), ("-time-limit 60", 5, 1), ("-iterations 30", 30, 0)]
)
def test_more_rivals_get_more_time_unless_it_is_stated(cli, takes, flags, count, looks):
    takes(im2col=6, winograd=4, dft=2)
    saved = cli(f"compare {MODEL} {flags} -format json").json
    assert (end_of(saved["runs"][0])[0], saved["looks"]) == (count, looks)


def test_rivals_are_settled_by_their_time_for_an_image(takes, small):
    takes(0.3, im2col=0.01)
    race = layertime.compare(*(layertime.Net(small, batch=batch) for batch in (1, 8)))
    assert race.runs[0].settings.iterations == 50


def test_rivals_in_blocks_stop_only_for_time(cli, takes):
    cap = cli(f"inspect {MODEL} -conv dft -format json").json["memory_bytes"] * 11 // 10
    takes(im2col=3, dft=0.01)
    saved = cli(f"compare {MODEL} -conv im2col,dft -memory {cap} -format json").json
    assert list(map(end_of, saved["runs"])) == [(9, 50, "time limit"), (50, None, "")]
    assert (saved["interleaved"], saved["looks"]) == (False, 0)


def test_a_sweep_needs_only_its_leader_and_keeps_its_looks(cli, takes):
    takes(0.1, im2col=0.1, winograd=0.1, dft=0.02)
    cli("sweep -model small.prototxt -over batch=1,2 -conv im2col,winograd,dft -output s.json")
    sweep = layertime.report("s.json")
    assert {(point.looks, run.settings.iterations) for point, run in sweep.measured()} == {(3, 10)}
    assert [lead.label for lead in sweep.leads()] == ["dft"]
    for point in sweep.points:
        point.looks = 10**5
    assert [lead.label for lead in sweep.leads()] == [None]


@pytest.mark.parametrize(("noise", "count"), [(0.01, 10), (0.2, 50)])
def test_a_sweep_without_rivals_stops_once_a_point_is_known(takes, small, noise, count):
    takes(noise, im2col=0.1)
    assert layertime.sweep(small, {"batch": [2]}).runs[0].settings.iterations == count


def simulate(ratio, noise, races, layers=4):
    """Counts the races with a verdict of a difference, stopping early and not, and their ends."""
    random, found = np.random.default_rng(0), Counter()
    schedule = Schedule(is_exact=False).for_race(Race([1, 1]))
    for _ in range(races):
        parts = random.lognormal(0, noise * layers**0.5, (layers, 2, 50)) * [[ratio], [1]]
        totals = parts.sum(0)
        taken = [list(map(iteration, own[: max(RACE_LOOKS)])) for own in totals.tolist()]
        end = next((n for n in RACE_LOOKS if schedule.is_settled([x[:n] for x in taken])), 50)
        found[end] += 1
        early = statistics.tests_for_look(schedule.looks(end, end < 50))
        for way, count, tests in (("early", end, early), ("fixed", 50, 1)):
            for what, rows in (("total", [totals]), ("layer", parts)):
                each = (speedup(*x[:, :count].tolist(), True, tests * len(rows)) for x in rows)
                found[what, way] += any(x.verdict in ("faster", "slower") for x in each)
    return found


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.3])
def test_equal_rivals_get_no_more_false_verdicts_than_in_50_iterations(noise):
    found = simulate(1, noise, 400)
    assert all(found[what, "early"] <= found[what, "fixed"] for what in ("total", "layer"))


def test_a_clear_case_stops_at_the_first_look():
    found = simulate(1.3, 0.05, 100)
    assert found["total", "early"] == 100 and found[10] >= 95
