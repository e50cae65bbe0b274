"""Makes the lesson's notebook from its page, so that the two cannot drift apart.

    python tools/make_lesson.py

The text and the pictures carry over. Each command becomes a call of the function of that name, and
its recorded output is left out, since the reader's own takes its place.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "convolution-cost.md"
NOTEBOOK = ROOT / "examples" / "convolution-cost.ipynb"

INTRODUCTION = """\
Run the cells in order, with nothing else running: each takes up to a minute or so. The stop button
keeps what has finished. The notebook needs layertime with its `report` extra, as the
[README](../README.md) says. [The page](../docs/convolution-cost.md) has the same text, with
commands and our output."""
SETTINGS = """\
import layertime

BATCH = 128  # try 16 on a slow machine
BATCHES = [1, 4, 16, 64]
ITERATIONS = 5
GPU = None  # or a card's number, such as 0"""
# A flag's value on the page, and the setting that stands for it in the notebook.
AS_SETTING = {
    ("iterations", "5"): "ITERATIONS",
    ("batch", "32"): "min(BATCH, 32)",
    ("gpu", "0"): "GPU",
    ("devices", "cpu,0"): '["cpu", GPU]',
    ("over", "batch=1,4,16,64"): '{"batch": BATCHES}',
}
FULL_BATCH = "128"
LONGEST_LINE = 100


def notebook_text(page: str) -> str:
    """What the page says before its first section is about the page."""
    title, sections = page.splitlines()[0], page[page.index("\n## ") :]
    cells = [("markdown", f"{title}\n\n{INTRODUCTION}"), ("code", SETTINGS), *_cells(sections)]
    notebook = {
        "cells": [_cell(number, *cell) for number, cell in enumerate(cells)],
        "metadata": {
            "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
            "language_info": {"name": "python"},
        },
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"


def _cells(text: str) -> Iterator[tuple[str, str]]:
    for part in re.split(r"(^```\w+\n.*?^```$)", text, flags=re.M | re.S):
        if part.startswith("```python"):
            yield "code", "\n".join(part.splitlines()[1:-1])
        elif part.startswith("```"):
            for command in re.findall(r"^(?:\$ )?layertime (.*)", part, re.M):
                yield "code", python_for(command)
        elif part.strip():
            # The notebook is in a folder beside the page's.
            yield "markdown", re.sub(r"\]\((?!\.\./|#|https?:)", "](../docs/", part.strip())


def _cell(number: int, kind: str, source: str) -> dict[str, Any]:
    cell = {"cell_type": kind, "id": f"cell-{number}", "metadata": {}}
    if kind == "code":
        cell |= {"execution_count": None, "outputs": []}
    return cell | {"source": source.splitlines(keepends=True)}


def python_for(command: str) -> str:
    name, *words = shlex.split(command)
    flags: dict[str, str] = {}
    for word, following in zip(words, [*words[1:], "-"], strict=True):
        if word.startswith("-"):
            flags[word[1:]] = "" if following.startswith("-") else following
    _, _, figure = flags.pop("plot", "").partition(":")  # a result shows its main one anyway
    flags.pop("output", None)
    flags.pop("details", None)  # a notebook shows them anyway
    flags.pop("plugin", None)  # an earlier cell has registered it
    model = [json.dumps(flags.pop("model"))] if "model" in flags else []
    keywords = [f"{flag}={_value(flag, written)}" for flag, written in flags.items()]
    if model and "batch" not in flags and not flags.get("over", "").startswith("batch"):
        keywords.append("batch=BATCH")
    if name == "time":
        schedule = [each for each in keywords if each.startswith("iterations=")]
        net = _call("net = layertime.Net", model + [k for k in keywords if k not in schedule])
        code = f"{net}\n{_call('result = layertime.time_net', ['net', *schedule])}"
        return f"{code}\ndel net  # to free its memory\nresult"
    if figure:
        call = _call(f"result = layertime.{name}", model + keywords)
        return f'{call}\ndisplay(result.plot("{figure}"))\nresult'
    if "GPU" not in "".join(keywords):
        return _call(f"layertime.{name}", model + keywords)
    call = _call(f"    result = layertime.{name}", model + keywords)
    return f"if GPU is not None:\n{call}\n    display(result)"


def _call(start: str, arguments: list[str]) -> str:
    if len(line := f"{start}({', '.join(arguments)})") <= LONGEST_LINE:
        return line
    indent = start[: len(start) - len(start.lstrip())]
    return f"{start}(\n{indent}    {', '.join(arguments)}\n{indent})"


def _value(flag: str, written: str) -> str:
    if (flag, written) in AS_SETTING:
        return AS_SETTING[flag, written]
    if flag == "over":
        name, _, values = written.partition("=")
        return f'{{"{name}": {_value(name, values)}}}'
    items = [item if item.isdigit() else json.dumps(item) for item in written.split(",")]
    if flag == "input":
        return f"({', '.join(['BATCH' if items[0] == FULL_BATCH else items[0], *items[1:]])})"
    if not written:
        return "True"
    return items[0] if len(items) == 1 else f"[{', '.join(items)}]"


if __name__ == "__main__":
    NOTEBOOK.write_text(notebook_text(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
