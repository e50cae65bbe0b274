"""Tables and the progress bar in windows of any width."""

import contextlib
import os
import re
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from wcwidth import wcswidth

from layertime.reports.document import Document, Table, shortened
from layertime.reports.formats import terminal
from layertime.reports.kinds import document_of
from layertime.results.comparison import Comparison
from layertime.support.progress import Bar
from tests.helpers import result_of

HEADERS = ["layer", "type", "forward ms", "spread", "", "verdict"]
ROWS = [
    ["conv1", "Convolution", "123456.7", "4%", "███▍", "slower"],
    ["relu1", "ReLU", "1.5", "9%", "", "same"],
]


def table_lines(window, rows=ROWS, **more):
    table = Table("", HEADERS, rows, (0, 1, 4, 5), **more)
    return terminal.render(Document("t", [], [table]), window=window).splitlines()[2:]


@pytest.mark.parametrize(
    ("window", "drop_order", "first_row"),
    [
        (53, (), "conv1 Convolution 123456.7 4% ███▍ slower"),
        (52, (), "conv1 Convolution 123456.7 4% slower"),
        (46, (), "conv1 123456.7 4% slower"),
        (33, (), "conv1 123456.7 slower"),
        (52, ("absent", "spread", ""), "conv1 Convolution 123456.7 ███▍ slower"),
        (44, ("spread", ""), "conv1 Convolution 123456.7 slower"),
        (30, ("spread",), "conv1 123456.7 slower"),
    ],
)
def test_the_least_useful_columns_go_first(window, drop_order, first_row):
    assert table_lines(window, drop_order=drop_order)[2].split() == first_row.split()


def test_the_columns_left_out_are_named():
    assert table_lines(33)[-1] == "(No room for type and spread.)"


def test_a_wide_window_keeps_names_that_a_pipe_shortens():
    rows = [["n" * 100, *ROWS[0][1:]]]
    assert "n" * 100 in table_lines(200, rows)[2]
    header, _, row = table_lines(None, rows)
    assert "…" in row and header.split() == " ".join(HEADERS).split()


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize("window", [12, 20, 40, 60, 80, 100])
def test_no_line_is_wider_than_the_window(window, encoding):
    result = result_of({"inception_4e/5x5_reduce" * 3: [1.0, 2.0, 3.0], "卷积层" * 9: [2.0] * 3})
    result.net.name = "卷积网络" * 20
    comparison = Comparison(labels=["a-long-file-name" * 4, "b"], runs=[result, result])
    for record in (result, comparison):
        text = terminal.render(document_of(record), encoding, window)
        assert max(map(wcswidth, text.splitlines())) <= window


@pytest.fixture
def in_window(redirected):
    """What a command shows on one of its streams, in a terminal of some width."""
    termios, fcntl = pytest.importorskip("termios"), pytest.importorskip("fcntl")

    def read_all(descriptor):
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while part := os.read(descriptor, 2**16):
                shown += part
        return shown.decode()

    def call(line, stream, columns):
        ours, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        with ThreadPoolExecutor() as pool:
            shown = pool.submit(read_all, ours)
            try:
                assert redirected(line, **{stream: theirs}).status == 0
            finally:
                os.close(theirs)
        os.close(ours)
        return shown.result()

    return call


def test_only_the_terminal_loses_columns(in_window, cli, saved, tmp_path, monkeypatch):
    shown = in_window("report old.json -output a.txt", "stdout", 50)
    assert max(map(len, shown.splitlines())) <= 50 and "No room for" in shown
    monkeypatch.setenv("COLUMNS", "50")
    piped = cli("report old.json").out
    assert re.search("^layer .* output .* roofline$", piped, re.M)
    assert (tmp_path / "a.txt").read_text(encoding="utf-8") == piped


@pytest.mark.parametrize(("columns", "room"), [(12, 12), (24, 24), (200, 80), (0, 80)])
def test_the_bar_stays_on_one_line_and_leaves_none(in_window, small, columns, room):
    shown = in_window("time -model small.prototxt -iterations 3", "stderr", columns)
    drawn, _, remarks = shown.rpartition(" \r")
    assert "timing:" in drawn and "\n" not in drawn and "timing:" not in remarks
    assert max(map(len, drawn.split("\r"))) < room and drawn.rpartition("\r")[2].isspace()


def test_a_terminal_that_goes_away_does_not_cost_the_run(redirected, small, monkeypatch):
    ours, theirs = os.openpty()
    show, open_ends = Bar.show, [ours]

    def show_and_hang_up(*arguments):
        show(*arguments)
        while open_ends:
            os.close(open_ends.pop())

    monkeypatch.setattr(Bar, "show", show_and_hang_up)
    done = redirected("time -model small.prototxt -iterations 1", stderr=theirs)
    os.close(theirs)
    assert done.status == 0 and "images/s" in done.out


def test_a_column_of_dashes_goes_first():
    rows = [["conv1", "128×96×55×55", "–", "1.5"], ["relu1", "128×96×55×55", "–", "2.5"]]
    table = Table("", ["layer", "output", "GFLOP/s", "ms"], rows, (0, 1), drop_order=("output",))
    text = terminal.render(Document("", [], [table]), "utf-8", 28)
    assert "128×96×55×55" in text.splitlines()[-2] + text.splitlines()[-1]
    assert "GFLOP/s" not in text.split("conv1")[0]


@pytest.mark.parametrize("window", [None, 40, 80, 200])
def test_numbers_and_shapes_are_whole_or_absent(window):
    rivals = [f"a_rival_with_a_long_name_{number}" for number in range(8)]
    row = ["inception_4e/5x5_reduce", "128×1024×112×112", *["0.088 (12.06×)"] * 8]
    table = Table("", ["layer", "output", *rivals], [row], (0, 1))
    shown = terminal.render(Document("t", [], [table]), window=window).splitlines()[4]
    _, *cells = re.split("  +", shown)
    assert set(cells) <= set(row) and (window or cells == row[1:])


def test_a_number_among_words_is_whole_or_absent():
    for width in range(3, 40):
        short = shortened("1,024 rows: 1.2e-05, with 16×16 (x 250)", width)
        numbers = re.findall(r"[\d.,×e-]*\d[\d.,×e-]*", short)
        assert len(short) <= width and set(numbers) <= {"1,024", "1.2e-05,", "16×16", "250"}


def test_a_bar_that_the_environment_turns_off_does_no_harm():
    script = """
from layertime.support import progress
type(progress.STDERR).is_terminal = True
bar = progress.Bar()
for done in range(3):
    bar.show("timing", done, 3)
"""
    environment = os.environ | {"TQDM_DISABLE": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
