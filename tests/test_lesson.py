"""The lesson's notebook is in step with its page, and runs."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers import QUICK_CEILINGS, ROOT
from tools.make_lesson import NOTEBOOK, PAGE, notebook_text, python_for

ON_A_GPU = 2  # commands, whose cells do nothing without one
SMALL = f"""
import contextlib, functools, gc, sys
gc.set_threshold(20_000)
sys.path.insert(0, {str(ROOT)!r})
import layertime.backends.cpu.ceilings
from layertime.backends.cpu.device import Cpu
Cpu.for_plain_products = lambda _: contextlib.nullcontext()  # as in conftest.py
vars(layertime.backends.cpu.ceilings).update({QUICK_CEILINGS})
layertime.explain = functools.partial(layertime.explain, iterations=3)
layertime.sweep = functools.partial(layertime.sweep, iterations=3)
BATCH, BATCHES, ITERATIONS = 2, [1, 2], 3
"""


def test_it_is_in_step_with_the_page():
    made = notebook_text(PAGE.read_text(encoding="utf-8"))
    assert NOTEBOOK.read_text(encoding="utf-8") == made, "run tools/make_lesson.py"


def test_it_is_valid_and_its_pictures_and_links_exist():
    book = nbformat.read(NOTEBOOK, 4)
    nbformat.validate(book)
    text = "\n".join(cell.source for cell in book.cells if cell.cell_type == "markdown")
    links = re.findall(r"\]\(([^)#]+)", text)
    assert any(link.endswith(".png") for link in links)
    assert [link for link in links if not (NOTEBOOK.parent / link).exists()] == []


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (
            "explain -input 128,8,9,9 -kernel 3 -filters 128 -inference",
            "layertime.explain(input=(BATCH, 8, 9, 9), kernel=3, filters=128, inference=True)",
        ),
        (
            "sweep -model lenet -over batch=1,8 -conv a,b -plot a.png",
            'layertime.sweep("lenet", over={"batch": [1, 8]}, conv=["a", "b"])',
        ),
        ("explain -model lenet -details -batch 1", 'layertime.explain("lenet", batch=1)'),
    ],
)
def test_a_command_becomes_a_call(command, code):
    assert python_for(command) == code


@pytest.mark.slow
def test_it_runs_at_a_small_batch(tmp_path):
    book = nbformat.read(NOTEBOOK, 4)
    page = PAGE.read_text(encoding="utf-8")
    for cell in book.cells:  # only `time` keeps all of CaffeNet's 60 million weights
        cell.source = re.sub(r'(?<!Net)\("caffenet",', r"\g<0> width=0.25,", cell.source)
        cell.source = cell.source.replace("input=(16,", "input=(BATCH,")
    book.cells[1].source = f"{SMALL}\n{book.cells[1].source}\n{SMALL}"
    NotebookClient(book, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    experiments = [c for c in book.cells if re.match(r"layertime\.|net = |result = ", c.source)]
    assert len(experiments) == len(re.findall(r"^(?:\$ )?layertime \w+ -", page, re.M)) - ON_A_GPU
    for cell in experiments:
        shown = cell.outputs[-1].data["text/html"]
        assert "<table" in shown and "<svg" in shown, cell.source
    homework = experiments[-1].outputs[-1].data["text/plain"]
    assert re.search(r"^mine .*×.* (slower|faster|same|unclear)$", homework, re.M), homework
    streams = [out.text for cell in book.cells for out in cell.get("outputs", []) if "text" in out]
    assert streams == []
