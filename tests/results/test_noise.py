"""Verdicts between processes."""

import json

import numpy as np
import pytest

import layertime
from layertime.results.comparison import Comparison
from layertime.results.noise import ALLOWANCE
from layertime.results.repeats import joined
from layertime.results.result import Process
from tests.helpers import DATA, result_of


def process(samples, load=None, gemm=(1e11, 1e11)):
    run = result_of({"a": list(samples)}, backward=0)
    run.processes = [Process(iterations=len(samples), foreign_load=load)]
    run.ceiling_samples = [
        type(run.ceilings)(**vars(run.ceilings) | {"gemm_flops_per_s": rate}) for rate in gemm
    ]
    run.ceilings = run.ceilings.best_of(run.ceiling_samples)
    return run


def total(a, b):
    return Comparison(labels=["old", "new"], runs=[a, b]).comparisons[0].total


@pytest.mark.parametrize(("repeats", "between"), [(1, ALLOWANCE), (3, 0.1), (5, 0.02), (5, 0.15)])
def test_with_noise_between_processes_95_intervals_in_100_hold_the_truth(repeats, between):
    random = np.random.default_rng(3)

    def run(mean):
        means = mean * random.lognormal(0, between, repeats)
        return joined([process(each * (1 + random.exponential(0.05, 10))) for each in means])

    found = [total(run(13), run(10)) for _ in range(1000)]
    assert 0.93 < np.mean([each.low < 1.3 < each.high for each in found]) < 0.98


def test_an_interval_between_repeats_worked_by_hand():
    # As for samples of 18, 20, 22 against 9, 10, 11, whatever the spread inside the processes.
    old, new = (joined([process([m - 1, m + 1]) for m in ms]) for ms in ((18, 20, 22), (9, 10, 11)))
    k = 2.776**2 * 0.01 / 3  # Fieller's ends solve (1 - f)² = k (1 + f²)
    assert total(old, new).high == pytest.approx(2 * max(np.roots([1 - k, -2, 1 - k])), rel=1e-3)


def test_steady_single_runs_still_get_the_allowance():
    found = total(process([10.0] * 50), process([10.8] * 50))
    assert found.high / found.speedup == pytest.approx(np.exp(1.96 * ALLOWANCE * 2**0.5), rel=1e-3)
    assert found.verdict == "unknown"


def test_repeats_can_show_that_two_runs_are_the_same():
    runs = [joined([process([mean] * 3) for mean in (9.9, 10, 10.1, 10, 10)]) for _ in "ab"]
    assert total(*runs).verdict == "same"


@pytest.fixture
def gate(cli):
    def call(old, new):
        layertime.save_result(old, "old.json")
        layertime.save_result(new, "new.json")
        done = cli("compare old.json new.json -fail-if-slower 10")
        return done.status, " ".join((done.out + done.err).split())

    return call


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"load": 0.4}, "other processes took 40% of the cores during new.json"),
        ({"gemm": (0.5e11, 0.5e11)}, "ceilings moved between the runs (GEMM -50%, memory +0%)"),
        ({"gemm": (1e11, 0.5e11)}, "ceilings moved during new.json (GEMM -50%, memory +0%)"),
    ],
)
def test_what_the_runs_recorded_widens_the_interval_and_is_named(gate, change, reason):
    assert gate(process([10.0] * 5), process([14.0] * 5))[0] == 1
    status, text = gate(process([10.0] * 5), process([14.0] * 5, **change))
    assert status == 2 and reason in text and "is unclear" in text


@pytest.mark.parametrize(
    ("loads", "factor"),
    [((0.05, 0.06), 1), ((0, 0.04), 1 / 0.96), ((0.5, 0), 2), ((0.4, 0.4), 1.1)],
)
def test_a_load_widens_by_the_part_that_only_one_run_had(loads, factor):
    quiet = total(process([10.0] * 5), process([10.0] * 5))
    found = total(*(process([10.0] * 5, load) for load in loads))
    assert found.high == pytest.approx(quiet.high * factor)


def test_a_gate_that_cannot_tell_says_what_would_settle_it(gate):
    old, new = process([10.0] * 5), process([11.0] * 5)
    status, text = gate(old, new)
    assert status == 2 and f"up to {1 / total(old, new).low - 1:.1%} longer" in text
    assert "`layertime time -repeats 10`" in text
    status, text = gate(*(joined([process([ms] * 3) for ms in (8, 10, 13)]) for _ in "ab"))
    assert status == 2 and "Give more -repeats" in text


@pytest.mark.parametrize(("ms", "status"), [(10.8, 0), (10.99, 2), (11.01, 2), (11.2, 1)])
def test_the_whole_interval_must_lie_on_one_side_of_the_limit(gate, ms, status):
    old, new = (joined([process([t * k] * 3) for k in (0.998, 1, 1.002)]) for t in (10, ms))
    assert gate(old, new)[0] == status


def test_a_partial_net_never_passes(gate):
    old, new = process([10.0] * 5), process([1.0] * 5)
    assert gate(old, new)[0] == 0
    old.net.skipped = new.net.skipped = ["odd"]
    assert gate(old, new)[0] == 2


def test_other_hardware_is_said_first_and_its_ceilings_widen_nothing(gate):
    new = process([20.0] * 5, gemm=(0.5e11, 0.5e11))
    new.machine["name"] = "Slow CPU"
    status, text = gate(process([10.0] * 5), new)
    assert status == 1 and "widened" not in text
    assert text.index("Different hardware: old.json ran on Some CPU") < text.index("iterations")


def test_a_faster_machine_passes_no_other_net(gate):
    new = process([1.0] * 5)
    new.machine["name"], new.layers[0].forward.flops = "Fast CPU", 10**9
    status, text = gate(process([10.0] * 5), new)
    assert status == 2 and "both the net and the hardware differ" in text


def test_a_first_release_file_tells_of_other_processes_in_its_warning(cli, write):
    content = json.loads((DATA / "result-v1.json").read_text())
    content["machine"]["threads"] = 2
    content["warnings"] = ["Other processes kept 0.8 of 2 cores busy during the run, so these..."]
    busy = write(json.dumps(content), "busy.json")
    [found] = cli("compare -format json", DATA / "result-v1.json", busy).json["comparisons"]
    assert found["widened_because"] == ["other processes took 40% of the cores during busy.json"]


def test_processes_that_chose_other_engines_keep_their_stages():
    runs = [process([2.0, 2.0]), process([4.0, 4.0])]
    for run, engine, stage in zip(runs, ("im2col", "dft"), ("im2col", "gemm"), strict=True):
        run.layers[0].engine = engine
        run.layers[0].forward.stage_samples_ms = {stage: run.layers[0].forward.samples_ms}
        run.warnings = ["Always.", f"It varies by {len(engine)}%."]
    both = joined(runs)
    assert (both.layers[0].engine, both.layers[0].forward.stages_ms) == (
        "mixed",
        {"im2col": 1, "gemm": 2},
    )
    assert both.warnings == ["Always.", "In process 1 (and 1 more): It varies by 6%."]


def test_processes_that_do_not_fit_the_samples_are_damage(cli):
    run = joined([process([1.0] * 3)] * 2)
    run.processes = [Process(iterations=3), Process(iterations=9)]
    layertime.save_result(run, "run.json")
    assert "processes and samples do not match" in cli("report run.json").err


@pytest.mark.parametrize("count", [1, 9, 10, 99, 100])
def test_percentiles_need_enough_samples(count, cli):
    samples = np.random.default_rng(0).exponential(5, count)
    layertime.save_result(result_of({"a": samples.tolist()}), "run.json")
    totals = cli("report run.json -format json").json["totals"]
    for percent, least in ((50, 1), (90, 10), (99, 100)):
        wanted = pytest.approx(np.percentile(3 * samples, percent)) if count >= least else None
        assert totals[f"p{percent}_ms"] == wanted
    assert ("p90" in cli("report run.json -details").out) == (count >= 10)
