"""Our parser against protobuf's own, and against damaged files."""

import re

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from layertime import InputError
from layertime.measure.inspection import inspect_plan
from layertime.options.records import DeviceOptions
from layertime.readers.files import prototxt_text
from layertime.readers.prototxt.checker import block, scalar
from layertime.readers.prototxt.parser import parse
from tests.helpers import SMALL_CAFFENET, plan_of
from tests.recordings import CAFFE, OPENCV

KINDS = {"count": "int", "rate": "float", "label": "string", "flag": "bool", "pool": "PoolMethod"}


def node_class():
    schema = """name: "node.proto" message_type { name: "Node"
        field { name: "count" number: 1 label: LABEL_REPEATED type: TYPE_INT32 }
        field { name: "rate" number: 2 label: LABEL_REPEATED type: TYPE_DOUBLE }
        field { name: "label" number: 3 label: LABEL_REPEATED type: TYPE_STRING }
        field { name: "flag" number: 4 label: LABEL_REPEATED type: TYPE_BOOL }
        field { name: "pool" number: 5 label: LABEL_REPEATED type: TYPE_ENUM type_name: ".Pool" }
        field { name: "child" number: 6 label: LABEL_REPEATED type: TYPE_MESSAGE
                type_name: ".Node" } }
        enum_type { name: "Pool"
            value { name: "MAX" number: 0 } value { name: "AVE" number: 1 } }"""
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(schema, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Node"))


Node = node_class()


def theirs(node):
    found = {name: list(getattr(node, name)) for name in KINDS}
    return found | {
        "pool": [["MAX", "AVE"][n] for n in node.pool],
        "child": [*map(theirs, node.child)],
    }


def ours(fields):
    found = {
        name: [scalar(f, kind) for f in fields if f.name == name] for name, kind in KINDS.items()
    }
    return found | {"child": [ours(block(f)) for f in fields if f.name == "child"]}


SPACE = st.sampled_from(["", " ", "\t", "\n", "  # a } comment\n"])
PIECES = ["a", " ", "#", "{", "é", "层", r"\n", r"\\", r"\"", r"\'", r"\101", r"\x41 ", r"\303\251"]
STRING = st.builds(
    lambda quote, parts: quote + "".join(parts) + quote,
    st.sampled_from("'\""),
    st.lists(st.sampled_from(PIECES), max_size=5),
)
VALUES = {
    "count": st.integers(-(2**31), 2**31 - 1).flatmap(
        lambda n: st.sampled_from([str(n), hex(n), oct(n).replace("0o", "0")])
    ),
    "rate": st.floats(-1e30, 1e30).map(repr)
    | st.sampled_from(["1.", ".5", "1e-5f", "2F", "-1E3", "7", "inf", "-inf"]),
    "label": st.lists(STRING, min_size=1, max_size=3).map(" ".join),
    "flag": st.sampled_from(["true", "false", "True", "False", "t", "f", "1", "0"]),
    "pool": st.sampled_from(["MAX", "AVE", "0", "1"]),
}


@st.composite
def messages(draw, depth=0):
    text = ""
    for name in draw(st.lists(st.sampled_from([*KINDS, *["child"] * (depth < 3)]), max_size=5)):
        value, colon = VALUES.get(name), ":"
        if name == "child":
            value = st.builds(
                lambda ends, inside: ends[0] + inside + ends[1],
                st.sampled_from(["{}", "<>"]),
                messages(depth + 1),
            )
            colon = draw(st.sampled_from([":", ""]))
        written = draw(
            value | st.lists(value, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        )
        text += f"{name}{draw(SPACE)}{colon}{draw(SPACE)}{written}"
        text += f"{draw(st.sampled_from(' ,;'))}{draw(SPACE)}"
    return text


@given(messages())
@settings(max_examples=300)
def test_reads_what_protobuf_reads(text):
    node = text_format.Parse(text, Node())
    assert ours(parse(text, "f")) == theirs(node)
    for style in (
        {},
        {"as_one_line": True, "use_short_repeated_primitives": True},
        {"pointy_brackets": True, "as_utf8": False},
    ):
        assert ours(parse(text_format.MessageToString(node, **style), "f")) == theirs(node)


NETS = [SMALL_CAFFENET, *(str(np.load(path)["prototxt"]) for path in CAFFE + OPENCV)]
DAMAGE = [
    "",
    "0",
    "-1",
    "7",
    "2147483647",
    "1e99",
    "inf",
    "{",
    "}",
    "[",
    '"',
    "“",
    "${N}",
    "x",
    '"x"',
    '"LSTM"',
    '"Data"',
    "true",
    "\xff",
]


@given(st.sampled_from(NETS), st.randoms(use_true_random=False))
@settings(max_examples=1500)
def test_a_mutated_file_gives_a_net_or_a_positioned_error(text, random):
    words = re.findall(r'"[^"]*"|[\w.-]+|\s+|.', text)
    numbers = [i for i, word in enumerate(words) if word[0].isdigit()]
    for _ in range(random.randint(1, 3)):
        place = random.choice(numbers) if random.random() < 0.6 else random.randrange(len(words))
        words[place] = random.choice(DAMAGE[:7] if random.random() < 0.6 else DAMAGE + words)
    try:
        plan = plan_of(prototxt_text("".join(words).encode("latin-1", "replace"), "net.prototxt"))
    except InputError as error:
        assert re.match(r"net\.prototxt:\d+:\d+: ", str(error))
    else:
        assert inspect_plan(plan, DeviceOptions(threads=2)).memory_bytes > 0


def test_every_field_knows_its_line_and_column():
    first, second = parse('a: 1\n  # note\n\tb {\n    c: "x" }', "f")
    assert [str(f.place) for f in (first, second, *second.value)] == ["f:1:1", "f:3:2", "f:4:5"]
    assert str(second.value[0].value.place) == "f:4:8"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a {\n b: 1\n", r"3:1: the file ends before the `\{` on line 1 .* cut short"),
        ('a: "x', "1:4: the file ends inside this string"),
        ("a:", "ends before `a` has a value"),
        ('a: "x\nb: 1', "1:4: this string has no closing quote"),
        ("a: 1 }", "1:6: this `}` closes nothing"),
        ("a 1", "a colon is missing"),
        ("\na: ${NUM_LABELS}", r"2:4: \$\{NUM_LABELS\} is a template's placeholder"),
        ("a: {{ n }}", "placeholder"),
        ("a\uff1a 1", "fullwidth colon.* Type : instead"),
        ("a = 1", "unexpected equals sign"),
        ("a: [1 2]", "expected `,` or `]`"),
        ("a {" * 101, "limit of 100 levels"),
    ],
)
def test_syntax_errors_give_cause_and_place(text, message):
    with pytest.raises(InputError, match=message):
        parse(text, "f")


def test_limits_are_exact():
    assert parse("a {" * 100 + "}" * 100, "f")
    with pytest.raises(InputError, match=r"f:100001:1: .*100,000 layers"):
        parse("layer {}\n" * 100_001, "f")
