"""-depth sums rows by module, and loses nothing."""

import csv
import io
import json

import pytest

import layertime
from tests.helpers import DATA, conv, inputs, layer

ONCE = {"iterations": 3, "warmup": 0}
TIED = 'param { name: "w" } param { name: "b" }'
NET = (
    inputs(x=(2, 4, 6, 6))
    + conv("x", "a/1/conv", more=TIED)
    + layer("ReLU", "a/1/conv", "a/1/relu")
    + conv("a/1/relu", "a/2/conv", more=TIED)
    + layer("Eltwise", "a/1/relu a/2/conv", "a/sum")
    + conv("a/sum", "b.v2/conv")
)
WEIGHTS = 4 * 4 * 9 + 4
ROWS = {1: ["in", "a", "b_v2"], 2: ["in", "a.1", "a.2", "a.sum", "b_v2.conv"]}


def total(rows, column):
    return sum(row[column] or 0 for row in rows)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_the_sums_equal_the_total(depth):
    result = layertime.time(NET, depth=depth, **ONCE)
    rows, layers = result.records(), result.layers
    if depth in ROWS:
        assert [row["layer"] for row in rows] == ROWS[depth]
    assert total(rows, "forward_ms") == pytest.approx(sum(x.forward.mean_ms for x in layers))
    backward = [x.backward for x in layers if x.backward]
    assert total(rows, "backward_ms") == pytest.approx(sum(x.mean_ms for x in backward))
    assert total(rows, "backward_flops") == sum(x.flops for x in backward)
    assert total(rows, "parameters") == 2 * WEIGHTS
    assert all(f"\n{row['layer']} " in str(result) for row in rows)
    inspection = layertime.inspect(NET, depth=depth)
    assert [row["name"] for row in inspection.records()] == [row["layer"] for row in rows]
    assert total(inspection.records(), "forward_macs") == 3 * 2 * 36 * 4 * 4 * 9
    assert total(inspection.records(), "parameters") == 2 * WEIGHTS


def test_json_keeps_every_layer_and_a_saved_one_is_summed_later(cli, write):
    write(NET)
    table = cli("time -model net.prototxt -iterations 1 -depth 1 -output r.json").out
    assert "\na      5 layers" in table
    with open("r.json", encoding="utf-8") as file:
        modules = {each["type"]: each["module"] for each in json.load(file)["layers"]}
    assert modules["Split"] == modules["ReLU"] == "a.1.relu"
    for command in ("report r.json", "compare r.json r.json", "inspect -model net.prototxt"):
        text = cli(f"{command} -depth 2 -format csv").out
        names = [row.get("layer", row.get("name")) for row in csv.DictReader(io.StringIO(text))]
        assert list(filter(None, names)) == ROWS[2]


def test_a_module_that_gains_a_layer_gets_a_verdict():
    longer = NET + layer("TanH", "b.v2/conv", "b.v2/tanh")
    race = layertime.compare(NET, longer, depth=1, inference=True, **ONCE)
    *_, unchanged, changed, _ = race.records()
    assert (unchanged["change"], changed["change"]) == ("none", "changed")
    assert changed["ms"] == pytest.approx(sum(x.mean_ms for x in race.runs[1].layers[-2:]))
    assert changed["speedup"] == pytest.approx(changed["baseline_ms"] / changed["ms"])


def test_a_file_without_modules_goes_by_its_names():
    old = DATA / "result-v1.json"
    assert layertime.report(old, depth=1).records() == layertime.report(old).records()


def test_a_depth_starts_at_one(cli):
    assert cli("inspect -model lenet -depth 0").status == 2
