"""A log is compared only with the same work, and only as finely as it was timed."""

import re

import pytest

from layertime.reports import kinds
from layertime.results.comparison import Comparison
from layertime.results.statistics import estimate, ratio_of
from tests.helpers import DATA, result_of

LOGS = DATA / "logs"
SMALL, LARGE, TRAINED, FROZEN = (
    (LOGS / f"{name}.log").read_text()
    for name in ("other-work-base", "other-work", "trained", "frozen")
)


@pytest.fixture
def compared(cli, write):
    def compare(first, second):
        files = write(first, "first"), write(second, "second")
        return cli("compare -format json", *files).json["comparisons"][0]

    return compare


@pytest.fixture
def timed(cli, write):
    """Our own run of the net that a log echoes."""

    def time(log, backward, form="json"):
        write(re.search(r"(?s)parameters: \n(.*?)\nI\d{4}", log)[1])
        done = cli(f"time -model net.prototxt -iterations 3 -backward {backward} -format {form}")
        return done.out if form == "json" else done.err

    return time


def with_a_forks_layer(log):
    return re.sub('"Input"|"ReLU"', '"Novel"', log)


@pytest.mark.parametrize("change", [str, with_a_forks_layer])
def test_other_kernels_are_other_work(compared, change):
    found = compared(change(SMALL), change(LARGE))
    assert found["speedup"] < 1 and found["changes"]["changed"]["layers"] == 2
    assert re.search("differ in c1 and c2 .*3×3.* against 7×7", found["other_work"])
    assert compared(change(SMALL), change(SMALL))["speedup"] == 1


def test_other_groups_pooling_or_types_are_other_work(compared):
    grouped = SMALL.replace("pad: 1", "pad: 1\n    group: 2", 1)
    assert "differ in c1 (" in compared(SMALL, grouped)["other_work"]
    assert "AVE" in compared(TRAINED, TRAINED.replace("MAX", "AVE"))["other_work"]
    assert compared(TRAINED, TRAINED.replace("ReLU", "TanH"))["other_work"].endswith("in r1")


@pytest.mark.parametrize("form", ["json", "caffe"])
def test_a_log_against_a_result(compared, timed, form):
    ours = timed(SMALL, "caffe", form)
    assert compared(SMALL, ours)["other_work"] is None
    assert "7×7" in compared(LARGE, ours)["other_work"]


@pytest.mark.parametrize("change", [str, with_a_forks_layer])
def test_layers_that_do_not_need_backward_are_other_work(compared, timed, change):
    trained, frozen = change(TRAINED), change(FROZEN)
    found = compared(trained, frozen)
    assert found["other_work"].startswith("backward differs in c1, r1")
    assert found["speedup"] is None and found["forward"]["speedup"] > 0
    ours = timed(TRAINED, "full")
    assert compared(frozen, ours)["other_work"].startswith("backward differs in c1, r1")
    assert compared(ours, trained)["other_work"] is None
    assert compared(frozen, timed(FROZEN, "caffe"))["other_work"] is None


def test_whole_milliseconds_leave_a_small_difference_unclear(cli):
    files = LOGS / "whole-ms-base.log", LOGS / "whole-ms.log"
    [found] = cli("compare -format json", *files).json["comparisons"]
    assert (found["speedup"], found["verdict"]) == (pytest.approx(0.875, abs=1e-4), "unknown")
    assert found["low"] < 0.75 and found["high"] > 1.1
    done = cli("compare -fail-if-slower 5", *files)
    assert done.status == 2 and "is unclear: 0.88×" in done.out


def test_but_not_a_large_one(cli, write):
    slow = (LOGS / "whole-ms.log").read_text().replace("time: 2 ms", "time: 9 ms")
    done = cli("compare -fail-if-slower 5", LOGS / "whole-ms-base.log", write(slow))
    assert done.status == 1 and "is slower than" in done.out


def test_the_gate_cannot_judge_without_an_interval(cli):
    done = cli("compare -fail-if-slower 5", LOGS / "log2014.log", LOGS / "log2014.log")
    assert done.status == 2 and "fewer than 3 samples" in done.err and "unclear" not in done.out


def test_times_far_below_their_resolution_have_a_finite_interval():
    found = ratio_of(*[estimate([1e-9] * 3, resolution=1)] * 2)
    assert (found.high, found.verdict) == (pytest.approx(1e6), "unknown")


def test_a_wide_interval_is_unclear_in_the_table_and_the_figure():
    runs = [result_of({"a": [10.0, 10.0, 10.0]}), result_of({"a": [5.0, 9.0, 20.0]})]
    comparison = Comparison(labels=["old", "new"], runs=runs)
    table = kinds.render(comparison, "table")
    assert table.count("unclear") == 5 and "unknown" not in table and "The layers" not in table
    assert b"unclear" in kinds.plots_of(comparison)[0].file("svg", "")
