"""Every kind of result prints, displays, and gives rows and figures."""

import csv
import io
import re
import sys
from html.parser import HTMLParser

import pytest

import layertime
from layertime import InputError, RunError
from tests.helpers import DATA, inputs, layer

SAVED = sorted(path.name for path in DATA.glob("*-v1.json"))
QUICK = {"iterations": 3, "warmup": 0}
NAME = "<b>$x^2$</b></script>=1"
HOSTILE = f'name: "{NAME}\\033[2J"' + inputs(x=(2, 2, 6, 6))
HOSTILE += layer(
    "Convolution", "x", "y", "convolution_param { num_output: 2 kernel_size: 3 }", NAME
)
KINDS = {
    "run": lambda: layertime.time_net(layertime.Net(HOSTILE), 3),
    "inspection": lambda: layertime.inspect(HOSTILE),
    "layer": lambda: layertime.explain(HOSTILE, NAME, **QUICK),
    "net": lambda: layertime.explain(HOSTILE, **QUICK),
    "comparison": lambda: layertime.compare(HOSTILE, conv=["im2col", "dft"], **QUICK),
    "sweep": lambda: layertime.sweep(HOSTILE, {"batch": [1, 2]}, **QUICK),
}


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_there_is_a_saved_file_of_each_kind():
    assert len({type(layertime.report(DATA / name)) for name in SAVED}) >= 4


@pytest.mark.parametrize("name", SAVED)
def test_it_prints_and_gives_rows_as_the_command_does(cli, name):
    result, table = layertime.report(DATA / name), cli("report", DATA / name)
    assert f"{result}\n" == table.out + table.err
    rows = list(csv.DictReader(io.StringIO(cli("report -format csv", DATA / name).out)))
    records = result.records()
    assert [list(record) for record in records] == [list(row) for row in rows]
    assert [{k: "" if v is None else str(v) for k, v in r.items()} for r in records] == rows


def test_an_inspection_prints_and_gives_rows_as_the_command_does(cli):
    found = layertime.inspect("lenet")
    assert f"{found}\n" == cli("inspect -model lenet").out
    conv1 = found.records()[1]
    assert ",".join(conv1) == cli("inspect -model lenet -format csv").out.splitlines()[0]
    assert (conv1["shape"], conv1["parameters"]) == ("64x20x24x24", 20 * 25 + 20)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_displays_with_its_names_as_text(kind):
    result = KINDS[kind]()
    page = Parsed(html := result._repr_html_())
    assert {"table", "svg"} <= set(page.tags) and not {"html", "body", "link"} & set(page.tags)
    assert any(NAME in text for text in page.texts) and NAME not in html
    assert re.fullmatch(r"<\w+: .{10,200}>", repr(result))
    assert "\033" not in html + str(result) + repr(result)
    assert all(
        isinstance(v, str | int | float | None) for r in result.records() for v in r.values()
    )
    result.plot().savefig(io.BytesIO(), format="svg")


def test_rows_keep_a_name_that_looks_like_a_formula():
    net = inputs(x=(1, 2)) + layer("ReLU", "x", "y", name="=1+1")
    assert layertime.inspect(net).records()[1]["name"] == "=1+1"


def test_figures_go_by_name():
    result = layertime.report(DATA / "result-v1.json")
    assert result.plot().get_suptitle().endswith("Time by layer")
    assert result.plot("roofline").axes[0].get_xlabel() == "FLOPs a byte"
    with pytest.raises(InputError, match=r"Did you mean roofline\?.* samples"):
        result.plot("rofline")
    with pytest.raises(InputError, match="name must be"):
        result.plot(0)


def test_an_inspections_bars_are_the_counts_by_hand():
    macs, parameters = layertime.inspect("lenet").plot().axes
    assert [bar.get_width() for bar in macs.patches] == [288_000, 1_600_000, 400_000, 5_000]
    assert [bar.get_width() for bar in parameters.patches] == [520, 25_050, 400_500, 5_010]


def test_a_deep_nets_inspection_keeps_the_largest_of_either():
    names = [
        tick.get_text() for tick in layertime.inspect("resnet50").plot().axes[0].get_yticklabels()
    ]
    assert len(names) == 24 and (names[0], names[-1]) == ("conv1", "fc")


def test_without_the_report_extra_a_notebook_gets_the_table(monkeypatch):
    result = KINDS["inspection"]()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    page = Parsed(result._repr_html_())
    assert page.tags == ["pre"] and str(result) in page.texts[0] and "pip install" in page.texts[0]
    with pytest.raises(RunError, match="needs matplotlib"):
        result.plot()


def test_it_prints_where_there_is_only_ascii(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    print(layertime.inspect("lenet"), flush=True)
    assert b"64x20x24x24" in sys.stdout.buffer.getvalue()
