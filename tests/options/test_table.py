"""A row in the table is all that a flag, its help and a keyword need."""

import re

import pytest

import layertime
from layertime.api import commands
from layertime.cli.help import COMMANDS
from layertime.options import table
from layertime.options.table import OPTIONS, Option, options_of
from tests.helpers import ROOT


def test_each_option_has_one_row_and_real_commands():
    assert len(OPTIONS) == len({option.name for option in OPTIONS})
    for option in OPTIONS:
        assert set(option.differs) <= set(option.commands.split()) <= {*COMMANDS, "Net"}


@pytest.fixture
def colour(monkeypatch):
    row = Option("shade_count", "N", "inspect", "How many shades.", int, 7)
    monkeypatch.setattr(table, "OPTIONS", [*OPTIONS, row])
    options_of.cache_clear()
    yield
    options_of.cache_clear()


def test_a_new_row_is_a_flag_and_a_keyword_of_its_commands_alone(cli, colour, monkeypatch):
    seen, inspect = [], commands.inspect

    def watched(request, listener):
        seen.append(request["shade_count"])
        return inspect(request, listener)

    monkeypatch.setattr(commands, "inspect", watched)
    cli("inspect -model lenet -shade-count 3")
    cli("inspect -model lenet")
    layertime.inspect("lenet", shade_count=4)
    layertime.inspect("lenet")
    assert seen == [3, 7, 4, 7]
    assert re.search(r"-shade-count N +How many shades\.  \[default: 7\]", cli("inspect -h").out)
    assert cli("time -model lenet -shade-count 3").status == 2
    with pytest.raises(TypeError):
        layertime.time("lenet", shade_count=4)


@pytest.mark.parametrize("name", ["iterations", "time_limit", "warmup", "seed", "repeats"])
def test_the_manual_has_the_defaults_of_a_run(name):
    page = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    [cell] = re.findall(rf"^\| `{table.flag_of(name)}` \|.*\| (.*) \|$", page, re.M)
    of_time, of_explain = (options_of(each).get(name) for each in ("time", "explain"))
    differs = of_explain and of_explain.default != of_time.default
    rest = f"; {of_explain.default} in explain" if differs else ""
    assert cell.replace("`", "") == f"{of_time.default}{rest}"
