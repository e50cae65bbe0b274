"""A log reads alike whatever happened to it on its way."""

import html
import quopri
import re
from dataclasses import replace
from functools import cache, partial
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layertime import InputError
from layertime.reports.kinds import render
from layertime.saved.caffe_log import read_log
from layertime.saved.files import load_record
from layertime.saved.json_form import from_json, to_json
from layertime.support.text import text_of
from tests.helpers import DATA
from tests.saved import transports as t

LENET = (DATA / "caffe-lenet.log").read_text()
LONG_NAME = "inception_3a/3x3_reduce_inception_3a/relu_3x3_reduce_0_split"
SOURCES = {
    "lenet": LENET.replace("conv2", LONG_NAME),
    **{
        name: (DATA / "logs" / f"{name}.log").read_text()
        for name in ("nvcaffe", "log2014", "forward-only", "recurrent-log", "stale-run", "trained")
    },
    "ours": (DATA / "logs" / "layertime-v1.log").read_text(),
}
ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"]
UNMARKED = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def runs_in(raw):
    return [replace(run, notes=[]) for run in read_log(text_of(raw), "log").finished.values()]


@cache
def clean(source):
    return runs_in(SOURCES[source].encode())


@cache
def clean_lenet():
    return load_record(str(DATA / "caffe-lenet.log"))


widths = st.integers(40, 130)
changes = st.one_of(
    st.sampled_from(list(t.PREFIXES)).map(lambda name: partial(t.prefixed, name=name)),
    widths.map(lambda width: partial(t.cut_at, width=width)),
    widths.map(lambda width: partial(t.word_wrapped, width=width)),
    st.just(t.coloured),
)


@st.composite
def journeys(draw):
    source = draw(st.sampled_from(list(SOURCES)))
    lines = SOURCES[source].splitlines()
    if draw(st.booleans()):
        lines = t.from_powershell(lines, draw(st.sampled_from([79, 119])))
    for change in draw(st.lists(changes, max_size=3)):
        lines = change(lines)
    return source, lines


@given(
    st.lists(journeys(), min_size=1, max_size=3),
    st.sampled_from(ENCODINGS),
    st.sampled_from(["\n", "\r\n"]),
)
@settings(max_examples=120)
def test_any_mix_of_wrapping_quoting_prefixing_and_concatenating(parts, encoding, newline):
    expected = [run for source, _ in parts for run in clean(source)]
    lines = [line for _, lines in parts for line in lines]
    assert runs_in(t.encoded(lines, encoding, newline)) == expected


@pytest.mark.parametrize("encoding", [*ENCODINGS, *UNMARKED])
def test_one_encoding_throughout(write, encoding):
    assert load_record(str(write(LENET.encode(encoding)))) == clean_lenet()


@pytest.mark.parametrize("lost", [1, 2, 3])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32", *UNMARKED])
def test_a_log_that_is_cut_inside_a_character(write, encoding, lost):
    raw = (LENET.replace("conv1", "größe") + "done 🎉").encode(encoding)[:-lost]
    result = load_record(str(write(raw)))
    assert result.totals == clean_lenet().totals and result.layers[1].name == "größe"


@pytest.mark.parametrize("end", ["", "\n"])  # so that the bytes come out both even and odd
@pytest.mark.parametrize(
    ("first", "second"), list(permutations(["utf-8", "utf-16", "utf-16-be", "utf-32"], 2))
)
def test_a_change_of_encoding_is_refused(write, first, second, end):
    file = str(write((LENET + end).encode(first) + (LENET + end).encode(second)))
    with pytest.raises(InputError, match="its own file") as refusal:
        load_record(file)
    assert refusal.value.problems[0].place.file == file


@pytest.mark.parametrize("wrap", [t.cut_at, t.word_wrapped])
@pytest.mark.parametrize("width", [7, 13, 24, 51, 64])
def test_narrow_wraps_under_quotes(wrap, width):
    lines = t.prefixed(wrap(SOURCES["lenet"].splitlines(), width), "quote")
    assert runs_in(t.encoded(lines)) == clean("lenet")


@pytest.mark.parametrize("wrap", [t.cut_at, t.word_wrapped])
@pytest.mark.parametrize("width", [40, 48])
def test_a_prefix_about_as_wide_as_the_fold(wrap, width):
    lines = t.prefixed(t.prefixed(SOURCES["lenet"].splitlines(), "logging"), "mpirun")
    assert runs_in(t.encoded(wrap(lines, width))) == clean("lenet")


def test_nvcaffes_warm_up_is_no_total_wherever_it_is_wrapped():
    text = SOURCES["nvcaffe"].replace("Forward/Backward", "Forward/\nBackward")
    assert runs_in(text.encode()) == clean("nvcaffe")


@pytest.mark.parametrize("prefix", t.PREFIXES)
@pytest.mark.parametrize("source", ["lenet", "nvcaffe", "ours"])
def test_another_prefix_in_place_of_glogs(source, prefix):
    lines = t.prefixed(t.without_headers(SOURCES[source].splitlines()), prefix)
    assert runs_in(t.encoded(lines)) == clean(source)
    assert runs_in(t.encoded(t.cut_at(lines, 72))) == clean(source)


LINES = LENET.splitlines()
OTHER_FORMS = {
    "no prefix": t.encoded(t.without_headers(LINES)),
    "INFO for glog's header": t.GLOG_HEADER.sub("INFO - ", LENET).encode(),
    "a rank after the header": LENET.replace("] ", "] [0] ").encode(),
    "a Windows path": LENET.replace(" caffe.cpp", r" C:\My Code\caffe.cpp").encode(),
    "a year in the header": LENET.replace("I1225", "I20241225").encode(),
    "numbered lines": t.encoded(f"{n:6}\t{line}" for n, line in enumerate(LINES)),
    "docker's records": t.encoded(t.docker_records(LINES)),
    "quoted-printable": quopri.encodestring(LENET.encode(), quotetabs=True),
    "a web page": html.escape(LENET).replace("\t", "\xa0 ").encode(),
    "syslog's tabs": LENET.replace("\t", "#011").encode(),
    "zeros where it was rotated": bytes(1001) + LENET.encode(),
    "carriage returns": t.encoded(LINES, newline="\r"),
    "no newlines": t.encoded(LINES, newline=" "),
    "blank lines": t.encoded(LINES, newline="\r\r\n"),
    "prose around": f"Why is\nforward: so slow?\nUse CPU.\n{LENET}Total Time: too long\n".encode(),
}


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_other_forms(write, form):
    assert load_record(str(write(OTHER_FORMS[form]))) == clean_lenet()


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("卷积 一", "utf-16"),
        ("conv→", "utf-8"),
        ("größe", "latin-1"),
        ("卷积", "gbk"),
        ("entrée", "latin-1"),
    ],
)
def test_names_in_other_scripts(name, encoding):
    escaped = "".join(f"\\{byte:03o}" for byte in name.encode())  # as protobuf echoes it
    text = LENET.replace('"conv1"', f'"{escaped}"').replace("conv1", name)
    [run] = runs_in(text.encode(encoding))
    assert (run.layers[1].name, run.layers[1].type) == (name, "Convolution")


def test_two_ranks_that_write_at_once_are_two_runs():
    def messages(text):  # glog writes each whole, the echo too
        return text.replace("\nI1225", "\0I1225").split("\0")

    other = LENET.replace(" 8235 ", " 8236 ").replace("pass: 9.7922", "pass: 9.5")
    turns = [line for pair in zip(messages(LENET), messages(other), strict=True) for line in pair]
    assert runs_in(t.encoded(turns)) == runs_in(LENET.encode()) + runs_in(other.encode())


@given(st.sampled_from(list(SOURCES)), st.randoms(use_true_random=False))
@settings(max_examples=100)
def test_a_damaged_log_is_refused_or_can_be_saved(write, source, random):
    words = SOURCES[source].split(" ")
    for _ in range(random.randint(1, 12)):
        start = random.randrange(len(words))
        junk = random.choice(["", "0", "9" * 40, "nan", "1e999", "-1", "}", "\n", '"', "\x1b["])
        words[start : start + random.choice([1, 1, 30])] = [junk]
    try:
        result = load_record(str(write(" ".join(words), "damaged.log")))
    except InputError as error:
        assert "damaged.log" in str(error)
    else:
        assert from_json(type(result), to_json(result)) == result
        assert render(result, "table") and render(result, "caffe")


@pytest.mark.parametrize(("encoding", "word"), [("latin-1", "é"), ("gbk", "卷"), ("utf-16-le", "")])
def test_a_heavily_coloured_log_is_read_in_any_encoding(encoding, word):
    coloured = re.sub(r"\S+", "\x1b[1;32m\\g<0>\x1b[0m", SOURCES["lenet"])
    assert runs_in(f"{word}\n{coloured}".encode(encoding)) == clean("lenet")
