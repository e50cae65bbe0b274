"""Every kind of result has a whole row in the table."""

from functools import cache

import pytest

import layertime
from layertime.reports import figure_names, kinds
from layertime.results.displayable import Displayable
from layertime.saved.files import load_record
from tests.helpers import DATA


@cache
def examples():
    records = [layertime.inspect("lenet"), *map(load_record, map(str, DATA.glob("*-v1.json")))]
    records.append(layertime.report(DATA / "sweep-v1.json", by="batch,engine"))
    return {type(record): record for record in records}


@pytest.mark.parametrize("kind", Displayable.__subclasses__(), ids=lambda kind: kind.__name__)
def test_it_has_a_page_rows_and_figures_and_says_why_it_lacks_the_others(kind):
    record = examples()[kind]
    assert kinds.document_of(record).blocks and kinds.rows_of(record)
    drawn = [plot.name for plot in kinds.plots_of(record)]
    assert kinds.plot_named(record).name == drawn[0]
    for name in set(figure_names.EVERY_NAME) - set(drawn):
        with pytest.raises(layertime.InputError) as refusal:
            kinds.plot_named(record, name)
        why, _, offered = refusal.value.problems[0].remedy.partition("Its figures are")
        assert why and drawn[0] in offered
