"""Reads the manual, to hold it against the code."""

import re

from layertime.layers.convolution import Convolution
from tests.helpers import ROOT


def text_of(name):
    return (ROOT / name).read_text(encoding="utf-8")


def has_kernel(kind, tuned):
    return kind in tuned or issubclass(kind, Convolution)  # those go to an engine


def tuned_in_docs(column):
    rows = [
        line.split("|")[1:-1]
        for line in text_of("docs/layers.md").splitlines()
        if line.startswith("| `")
    ]
    return {
        name: row[column].strip() != "plain"
        for row in rows
        if len(row) == 4
        for name in re.findall(r"`(\w+)`", row[0])
    }
