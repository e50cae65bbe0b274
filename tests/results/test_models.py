"""Comparisons between different models."""

import pytest

from layertime.results.comparison import Comparison
from tests.helpers import conv, dense, inputs, layer, result_of

X = inputs(x=(2, 3, 8, 8))
OLD = X + conv("x", "c1") + layer("BatchNorm", "c1", "bn") + conv("bn", "c2") + dense("c2", "fc")
NARROW = "num_output: 2 kernel_size: 3 pad: 1"
NEW = (
    X + conv("x", "stem") + conv("stem", "c2", NARROW) + layer("TanH", "c2", "t") + dense("t", "fc")
)
CHANGES = {"stem": "none", "c2": "changed", "t": "added", "fc": "changed", "bn": "removed"}


def compared(a, b):
    return Comparison(labels=["a", "b"], runs=[a, b], interleaved=True).comparisons[0]


def changes_in(comparison):
    return {x["name"]: x["change"] for x in comparison["layers"] if x["type"] != "Input"}


def test_the_accounts_of_a_difference_worked_by_hand():
    old = result_of({"same": [4.0] * 3, "gone": [2.0] * 3, "grown": [1.0] * 3}, backward=1)
    new = result_of({"same": [3.5] * 3, "grown": [1.5] * 3, "new": [0.5] * 3}, backward=1)
    new.layers[1].forward.flops *= 2
    new.layers[2].type = "TanH"
    new.totals.forward_samples_ms = [6.0] * 3  # 0.5 ms more than its layers
    found = compared(old, new)
    assert found.total.speedup == pytest.approx(14 / 11.5) and found.total.verdict == "faster"
    assert found.other_work == "the nets differ in grown, new and gone"
    accounts = {change: (x.baseline_ms, x.ms) for change, x in found.accounts().items()}
    assert accounts == {
        "removed": (4, 0),
        "added": (0, 1),
        "changed": (2, 3),
        "none": (8, 7),
        "outside": (0, 0.5),
    }


def test_names_are_matched_first_and_then_type_shape_and_order():
    old = result_of({name: [1.0] * 3 for name in ("a", "b", "c", "wide")})
    new = result_of({name: [1.0] * 3 for name in ("broad", "x", "y", "a")})
    old.layers[3].shape = new.layers[0].shape = [10, 99]
    assert [x.old.name for x in compared(old, new).layers] == ["wide", "b", "c", "a"]


@pytest.fixture
def models(write):
    write(OLD, "old.prototxt")
    write(NEW, "new.prototxt")
    return "-model old.prototxt -model new.prototxt -iterations 3"


def test_two_models_run_interleaved(cli, models):
    report = cli(f"compare {models} -format json").json
    [found] = report["comparisons"]
    assert report["interleaved"] and report["labels"] == ["old.prototxt", "new.prototxt"]
    assert changes_in(found) == CHANGES and found["low"] < found["speedup"] < found["high"]
    assert found["agrees"] is None and "parameters: 1.30 k → 702" in found["differences"]
    rates = [run["totals"]["images_per_s"] for run in report["runs"]]
    assert found["speedup"] == pytest.approx(rates[1] / rates[0])


def test_saved_runs_of_two_models_compare_alike_and_the_gate_judges_them(cli, models):
    for name in ("old", "new"):
        cli(f"time -model {name}.prototxt -iterations 3 -label {name}est -output {name}.json")
    done = cli("compare old.json new.json -fail-if-slower 1e6 -output c.json -plot c.svg")
    assert done.status == 0 and "newest against oldest" in done.out
    assert changes_in(cli("report c.json -format json").json["comparisons"][0]) == CHANGES
    rows = [line.split()[:4] for line in done.out.splitlines()]
    assert rows.index(["c1", "→", "stem", "Convolution"]) + 1 == [r[:1] for r in rows].index(["bn"])
    with open("c.svg", encoding="utf-8") as figure:
        text = figure.read()
    assert all(f">{bar}<" in text for bar in ("1 removed", "1 added", "2 changed", "1 unchanged"))


def test_a_smaller_input_changes_every_layer_and_still_gets_a_total(cli, write):
    write(X + conv("x", "c"))
    for size in (8, 4):
        cli(
            f"time -model net.prototxt -shape x=2,3,{size},{size} -iterations 3 -output {size}.json"
        )
    [found] = cli("compare 8.json 4.json -format json").json["comparisons"]
    assert found["speedup"] and changes_in(found) == {"c": "changed"}
    assert "input: 3×8×8 → 3×4×4" in found["differences"]


def test_other_gradients_leave_forward_alone_even_between_models(cli, models, write):
    cli("time -model old.prototxt -iterations 3 -output old.json")
    cli("time -model new.prototxt -iterations 3 -inference -output new.json")
    [found] = cli("compare old.json new.json -format json").json["comparisons"]
    assert found["speedup"] is None and found["forward"]["speedup"]
    assert "nets differ" in found["other_work"] and "no gradients" in found["other_work"]
    frozen = "param { lr_mult: 0 } param { lr_mult: 0 }"
    write(X + conv("x", "c1", more=frozen) + conv("c1", "c2") + dense("c2", "fc"), "new.prototxt")
    [found] = cli(f"compare {models} -format json").json["comparisons"]
    assert found["speedup"] is None and "backward differs in c1" in found["other_work"]


def test_a_layer_that_now_needs_a_data_gradient_is_changed(cli, models, write):
    write(OLD.replace(conv("x", "c1"), layer("Scale", "x", "s") + conv("s", "c1")), "new.prototxt")
    [found] = cli(f"compare {models} -format json").json["comparisons"]
    assert found["speedup"] and changes_in(found)["c1"] == "changed"


def test_a_partial_net_has_no_total_against_a_whole_one(cli, models, write):
    write(OLD + layer("Odd", "fc", "odd"), "new.prototxt")
    done = cli(f"compare {models} -skip-unsupported -fail-if-slower 10")
    assert done.status == 2 and "a net is partial" in done.err and "comes from" not in done.out


def test_a_shape_goes_to_the_models_that_have_that_input(cli, models, write):
    write(NEW.replace("'x'", "'image'"), "new.prototxt")
    line = f"compare {models} -shape x=1,3,8,8 -shape image=5,3,8,8"
    assert [run["net"]["batch"] for run in cli(f"{line} -format json").json["runs"]] == [1, 5]
    assert "names y, which is not an input" in cli(f"{line} -shape y=1").err


def test_models_and_engines_combine(cli, models):
    report = cli(f"compare {models} -conv im2col,dft -format json").json
    assert report["labels"][1:3] == ["old.prototxt dft", "new.prototxt im2col"]
    assert [found["agrees"] for found in report["comparisons"]] == [True, None, None]
