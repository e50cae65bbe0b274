"""Files as people save them, old formats, solvers, and files that are no net."""

import pytest

import layertime
from layertime.errors import Place
from tests.helpers import SMALL_CAFFENET, conv, inputs

CLEAN = "# a comment\n" + SMALL_CAFFENET
SAVED = {
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian, no mark": CLEAN.encode("utf-16-be"),
    "utf-16 little-endian, no mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "gbk comment": CLEAN.replace("comment", "卷积層").encode("gbk"),
    "latin-1 comment": CLEAN.replace("comment", "größe").encode("latin-1"),
    **{
        f"{encoding} comments": (f"# {words}\n" * 40 + CLEAN).encode(encoding)
        for encoding, words in {
            "shift_jis": "畳み込み層の表示、ソフト",
            "euc_kr": "합성곱 계층입니다",
            "big5": "卷積層的設定許功蓋",
            "cp1251": "Свёрточный слой сети",
            "cp1252": "“größe” – élayer… €",
        }.items()
    },
    "tabs": CLEAN.replace(" ", "\t"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "latin-1 no-break spaces": CLEAN.replace(" ", "\xa0").encode("latin-1"),
    "full-width spaces": CLEAN.replace(" ", "\u3000"),
    "gbk full-width spaces": CLEAN.replace(" ", "\u3000").encode("gbk"),
    "curly quotes": CLEAN.replace(': "', ": “").replace('"', "”"),
    "slash comments": CLEAN.replace("#", "//") + "/* the\nend */",
    "dos end mark": CLEAN + "\x1a",
    "colons and semicolons": CLEAN.replace("layer {", "layer : {").replace("}\n", "};\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_saved_form_reads_like_the_clean_one(cli, write, form):
    clean = cli("inspect -format json -model", write(CLEAN)).json
    assert cli("inspect -format json -model", write(SAVED[form])).json == clean


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("卷积", "utf-8"),
        ("conv→3×3", "utf-8"),
        ("תא", "utf-8"),
        ("a×b→c", "utf-8"),
        ("卷积", "gbk"),
        ("größe", "latin-1"),
    ],
)
def test_names_keep_their_script(cli, write, name, encoding):
    path = write((inputs(x=(1, 1, 4, 4)) + conv("x", name)).encode(encoding))
    assert name in cli("inspect -format json -model", path).json["params"]


@pytest.mark.parametrize("name", ["größe", "卷积", "conv→"])
@pytest.mark.parametrize(
    "stray",
    [b"# \xff", b"# caf\xe9s", b'name: "\xe9"', "# 卷积层的设定".encode("gbk"), b"# \xe5\x8d"],
)
def test_bytes_that_are_not_utf_8_leave_other_names_alone(write, name, stray):
    text = inputs(x=(1, 1, 4, 4)) + conv("x", name).strip()
    assert list(layertime.inspect(write(text.encode() + stray)).params) == [name]


@pytest.mark.parametrize("pad", ["", " "])  # so that the bytes come out both even and odd
@pytest.mark.parametrize("encodings", [("utf-16", "utf-8"), ("utf-8", "utf-16")])
def test_a_comment_does_not_swallow_a_part_in_another_encoding(write, encodings, pad):
    start, rest = inputs(x=(1, 1, 4, 4)) + "# and then", conv("x", "y").strip() + pad
    with pytest.raises(layertime.InputError, match="UTF-8"):
        layertime.inspect(write(start.encode(encodings[0]) + rest.encode(encodings[1])))


def test_escaped_names_that_are_not_utf_8_stay_distinct():
    text = inputs(x=(1, 1, 4, 4)) + conv("x", r"\276") + conv("x", r"\277")
    assert list(layertime.inspect(text).params) == [r"\xbe", r"\xbf"]


V0 = """name: "n" input: "x" input_dim: 2 input_dim: 3 input_dim: 8 input_dim: 8
layers { layer { name: "pad" type: "padding" pad: 1 } bottom: "x" top: "padded" }
layers { layer { name: "c" type: "conv" num_output: 4 kernelsize: 3 biasterm: false blobs_lr: 0 }
         bottom: "padded" top: "c" }
layers { layer { name: "p" type: "pool" pool: AVE kernelsize: 2 stride: 2 } bottom: "c" top: "p" }
layers { layer { name: "f" type: "innerproduct" num_output: 5 } bottom: "p" top: "f" }"""
V1 = """name: "n" input: "x" input_shape { dim: 2 dim: 3 dim: 8 dim: 8 }
layers { name: "c" type: CONVOLUTION bottom: "x" top: "c" blobs_lr: 0 weight_decay: 1
         convolution_param { num_output: 4 kernel_size: 3 pad: 1 bias_term: false } }
layers { name: "p" type: 17 bottom: "c" top: "p"
         pooling_param { pool: 1 kernel_size: 2 stride: 2 } }
layers { name: "f" type: INNER_PRODUCT bottom: "p" top: "f"
         inner_product_param { num_output: 5 } }"""
MIXED = V1.replace(
    'layers { name: "f" type: INNER_PRODUCT', 'layer { name: "f" type: "InnerProduct"'
)


@pytest.mark.parametrize("text", [V0, V1, MIXED], ids=["v0", "v1", "mixed"])
def test_old_formats(cli, write, text):
    net = cli("inspect -format json -model", write(text)).json
    assert net["blobs"] == {"x": [2, 3, 8, 8], "c": [2, 4, 8, 8], "p": [2, 4, 4, 4], "f": [2, 5]}
    assert net["params"] == {"c": [[4, 3, 3, 3]], "f": [[5, 64], [5]]}
    assert [layer["type"] for layer in net["layers"]] == [
        "Input",
        "Convolution",
        "Pooling",
        "InnerProduct",
    ]
    assert [layer["parameter_gradient"] for layer in net["layers"]] == [False, False, False, True]
    assert not net["warnings"]


@pytest.mark.parametrize(
    "reference", ["models/a/train.prototxt", "train.prototxt", r"C:\elsewhere\\train.prototxt"]
)
def test_a_solver_leads_to_its_net(cli, write, reference):
    write(SMALL_CAFFENET, "caffe/models/a/train.prototxt")
    solver = write(f'net: "{reference}" base_lr: 0.01', "caffe/models/a/solver.prototxt")
    done = cli("inspect -format json -model", solver)
    assert done.json["name"] == "small" and "solver file" in done.err


def test_a_solver_may_hold_its_net(cli, write):
    solver = write(f"base_lr: 0.1 net_param {{ {SMALL_CAFFENET} }}")
    assert cli("inspect -format json -model", solver).json["name"] == "small"


@pytest.mark.parametrize(
    ("content", "place", "word"),
    [
        ("base_lr: 0.1", (1, 1), "solver"),
        ('\nnet: "gone.prototxt"', (2, 1), "gone.prototxt"),
        ('net: "net.prototxt"', (1, 1), "solver too"),
        (b"\n\x08CaffeNet\x12\x04\x00\x01\x02" + bytes(range(256)), None, ".caffemodel"),
        (b"#" * (16 * 2**20 + 1), None, "16 MiB"),
        ("", (1, 1), "no layer"),
        ('input: "x" input_dim: 1 layer { type: "ReLU" }', (1, 12), "input_dim"),
        ('layer { name: "a"\n name: "b" }', (2, 2), "line 1"),
        ("layer { pooling_param { pool: AVG } }", (1, 31), "AVE"),
        ('layer { name: "a"\nlayer { name: "b" } }', (2, 1), "`}`"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unusable_files(write, content, place, word):
    file = str(write(content))
    with pytest.raises(layertime.InputError) as refusal:
        layertime.inspect(file)
    [problem] = refusal.value.problems
    assert problem.place == (place and Place(file, *place)) and word in str(problem)


def test_an_unknown_field_warns_once_with_its_line(cli, write):
    odd = "num_output: 2 kernel_size: 1 sparsity: 2"
    done = cli(
        "time -iterations 1 -model",
        write(inputs(x=(1, 1, 4, 4)) + conv("x", "a", odd) + conv("a", "b", odd)),
    )
    assert done.status == 0 and done.err.count("sparsity ") == 1
    assert "net.prototxt:2:" in done.err


def test_convert_escapes_what_a_terminal_would_obey(cli, write):
    name = "größe\x7f\u009b2J\u202e\u200f卷"
    printed = cli(
        "convert -model", write(inputs(x=(1, 1, 4, 4)) + conv("x", "y").replace('"y"', f'"{name}"'))
    ).out
    assert r'name: "größe\177\302\2332J\342\200\256\342\200\217卷"' in printed
    assert printed.replace("\n", "").isprintable()
    assert cli("inspect -format json -model", write(printed)).json["layers"][-1]["name"] == name
