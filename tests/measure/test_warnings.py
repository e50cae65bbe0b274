"""A warning is for something that the user should act on."""

from types import SimpleNamespace

import pytest

from layertime.api.listeners import Listener
from layertime.api.repeats import Processes
from layertime.api.request import Request
from layertime.measure.warnings import about_noise, remark_on_samples
from tests.helpers import result_of


@pytest.mark.parametrize(
    ("samples", "stopped_by", "remedies"),
    [
        ([1.0, 1.5] * 25, "", []),  # they vary by 20%, and the total is known to 6%
        ([1.0, 1.05, 1.1], "", []),  # few, but steady
        ([1.0, 1.5] * 3, "", ["-iterations."]),
        ([1.0, 1.5] * 3, "time limit", ["-time-limit."]),
        ([1.0, 1.5] * 5, "verdicts", []),
    ],
)
def test_noise_counts_only_if_it_leaves_the_answer_in_doubt(samples, stopped_by, remedies):
    found = about_noise(result_of({"a": samples}, stopped_by=stopped_by))
    assert [warning.split()[-1] for warning in found] == remedies


@pytest.mark.parametrize(("count", "warnings"), [(2, 1), (10, 0)])
def test_the_noise_of_repeats_is_that_of_all_their_samples(monkeypatch, count, warnings):
    def run_one(processes, *_):
        run = result_of({"a": [1.0, 1.5] * 3})
        run.ceiling_samples, run.warnings = [run.ceilings], about_noise(run)
        processes._runs.append(run)

    monkeypatch.setattr(Processes, "_run_one", run_one)
    request = Request("time", {"model": "lenet"})
    processes = Processes(*request.prepared(Listener()), request.schedule(), [], Listener())
    assert len(processes.run(count).warnings) == warnings


@pytest.mark.parametrize(
    ("late", "kind", "remarks"), [(1, "ReLU", (0, 1)), (20, "ReLU", (1, 0)), (50, "Filter", (0, 1))]
)
def test_a_late_host_is_a_warning_if_it_is_frequent_and_avoidable(late, kind, remarks):
    result = result_of({"a": [1.0] * 50})
    result.layers[0].type = kind
    remark_on_samples(result, [[SimpleNamespace(host_fell_behind=n < late)] for n in range(50)])
    assert (len(result.warnings), len(result.notes)) == remarks
