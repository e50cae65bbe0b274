import numpy as np
import pytest

from layertime.results.comparison import Comparison
from layertime.results.statistics import speedup, student_t
from tests.helpers import result_of


@pytest.mark.parametrize(
    ("chance", "freedom", "tabled"),
    [
        (0.05, 1, 12.706),
        (0.05, 2, 4.303),
        (0.05, 9, 2.262),
        (0.05, 30, 2.042),
        (0.001, 10, 4.587),
        (0.05, 1000, 1.962),
    ],
)
def test_student_against_the_tables(chance, freedom, tabled):
    assert student_t(chance, freedom) == pytest.approx(tabled, abs=1e-3)


def test_an_interval_worked_by_hand():
    # Both means have a relative variance of 0.01 / 3, with 4 degrees of freedom together.
    found, k = speedup([18, 20, 22], [9, 10, 11], paired=False), 2.776**2 * 0.01 / 3
    low, high = sorted(np.roots([1 - k, -2, 1 - k]))  # of (1 - f)² = k (1 + f²)
    assert (found.low, found.speedup, found.high) == pytest.approx((2 * low, 2, 2 * high), rel=1e-3)
    assert found.verdict == "faster"
    paired = speedup([18, 20, 22], [9, 10, 11], paired=True)
    assert (paired.low, paired.high) == pytest.approx((2, 2))


@pytest.mark.parametrize(
    ("rival", "verdict"),
    [
        ([20, 21, 20], "slower"),
        ([5, 9, 20], "unknown"),
        ([9.9, 10, 10.1], "same"),
        ([9.7, 10, 10.3], "unknown"),
        ([10.2, 10.35, 10.5], "unknown"),
        ([10.1] * 3, "same"),
        ([5, 5], "unknown"),
        ([0, 0, 0], "unknown"),
    ],
)
def test_verdicts(rival, verdict):
    assert speedup([10, 10, 10], rival, paired=False).verdict == verdict


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("count", [10, 50])
def test_the_interval_covers_the_true_ratio_95_times_in_100(paired, count):
    random = np.random.default_rng(1)
    drift = random.lognormal(0, 0.2, (2000, count)) if paired else 1
    baseline, rival = (
        mean * drift * (1 + random.exponential(0.15, (2000, count))) for mean in (3, 2)
    )
    found = [speedup(a, b, paired) for a, b in zip(baseline.tolist(), rival.tolist(), strict=True)]
    assert 0.93 < np.mean([each.low < 1.5 < each.high for each in found]) < 0.97


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("count", [5, 16, 50])
def test_stalls_and_heavy_tails_give_few_false_verdicts(paired, count):
    random, shape = np.random.default_rng(3), (2, 300, count)
    stalls = random.lognormal(0, 0.03, shape) * np.where(random.random(shape) < 0.02, 750, 1)
    for times in (stalls, 1 + random.pareto(1.5, shape)):
        found = [speedup(a, b, paired) for a, b in zip(*times.tolist(), strict=True)]
        assert np.mean([not each.low <= 1 <= each.high for each in found]) <= 0.05


def compared(a, b):
    return Comparison(labels=["a", "b"], runs=[a, b]).comparisons[0]


def test_a_hundred_layers_give_few_false_verdicts():
    random = np.random.default_rng(2)

    def noisy():
        return result_of({f"l{i}": random.lognormal(0, 0.5, 20).tolist() for i in range(100)})

    false = [
        any(x.speedup.verdict in ("faster", "slower") for x in compared(noisy(), noisy()).layers)
        for _ in range(40)
    ]
    assert sum(false) <= 4


BASE = {"a": [4.0] * 3, "b": [2.0] * 3, "c": [1.0] * 3}


def test_other_batches_compare_per_image():
    found = compared(result_of(BASE, batch=10), result_of(BASE, batch=40))
    assert (found.total.speedup, found.layers[0].speedup.speedup) == (4, 4)
    assert found.differences == ["batch: 10 → 40"]


def test_the_layers_behind_a_difference():
    main, saved = compared(
        result_of(BASE), result_of(BASE | {"a": [1.0] * 3, "c": [0.5] * 3})
    ).main_layers()
    assert [layer.name for layer in main] == ["a"] and saved == 10.5


def test_another_backward_mode_compares_forward_only():
    found = compared(result_of(BASE), result_of(BASE, backward=1, gradients="parameters"))
    assert (found.total.speedup, found.total.verdict, found.forward.speedup) == (None, "unknown", 1)
    assert "all gradients against parameter gradients only" in found.other_work
    assert {layer.scope for layer in found.layers} == {"forward"}


def test_a_partial_net_gets_no_total():
    partial = result_of({"a": BASE["a"]})
    partial.net.skipped = ["b", "c"]
    assert "partial" in compared(result_of(BASE), partial).other_work
