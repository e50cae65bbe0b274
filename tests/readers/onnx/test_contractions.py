"""Einsum, Attention, and convolutions with computed filters, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import layertime
from tests.readers.onnx.graphs import types_of
from tests.readers.onnx.single_nodes import Case, seeds


@seeds(40)
def test_any_einsum(seed):
    """Against NumPy, which broadcasts in more cases than ONNX Runtime."""
    case = Case(seed, opset=12)
    sizes, leading = dict(zip("abcDE", case.sizes(5), strict=True)), case.sizes(case.pick(0, 2))
    terms, operands = [], []
    for index in range(case.pick(1, 2, 2, 3, 4)):
        letters = case.random.choice(list(sizes), case.random.integers(5)).tolist()
        cut, shape = case.random.integers(len(letters) + 1), [sizes[name] for name in letters]
        shape[cut:cut] = [case.pick(length, 1) for length in leading]
        letters[cut:cut] = ["..."] if leading else []
        terms.append("".join(letters))
        operands.append(case.floats(*shape, stored=index and case.pick(False, True)))
    equation = ", ".join(terms)
    if case.pick(False, True, True):
        used = [name for name in sizes if name in equation and case.pick(False, True)]
        equation += "->" + "".join(case.random.permutation(used + ["..."] * bool(leading)))
    case.add("Einsum", *operands, equation=equation)
    arrays = [(case.feeds | case.stored)[name] for name in operands]
    case.check({"y": np.asarray(np.einsum(equation, *arrays))})


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqc,bchw->bqhw", [(2, 6, 3), (2, 3, 4, 5)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("bij,bjk", [(2, 3, 4), (2, 4, 5)]),
        ("bij,bjk->bik", [(1, 3, 4), (2, 4, 5)]),
        ("i,j->ji", [(3,), (4,)]),
    ],
)
def test_usual_einsums(equation, shapes):
    case = Case()
    case.add("Einsum", *(case.floats(*shape) for shape in shapes), equation=equation)
    assert types_of(case.check()) == "Einsum"


def attention(case):
    batch, groups, share, queries, keys, depth, value_depth = case.sizes(7, most=3)
    heads, past = groups * share, case.pick(0, 0, 2)
    shapes = [(heads, queries, depth), (groups, keys, depth), (groups, keys, value_depth)]
    attributes = {
        "scale": case.pick(None, 0.7),
        "softcap": case.pick(None, 0.4),
        "is_causal": case.pick(0, 1),
    }
    if case.pick(False, True):
        shapes = [(length, count * width) for count, length, width in shapes]
        attributes |= {"q_num_heads": heads, "kv_num_heads": groups}
    operands = [case.floats(batch, *shape) for shape in shapes] + [None] * 3
    mask = (case.pick(batch, 1), case.pick(heads, 1), queries, past + keys)[case.pick(0, 1, 2) :]
    if kind := case.pick(None, "added", "boolean"):
        values = case.random.uniform(-1, 1, mask).astype(np.float32)
        operands[3] = case.given(values if kind == "added" else values > -0.4, case.pick(0, 1))
    if past:
        operands[4:] = [case.floats(batch, groups, past, width) for width in (depth, value_depth)]
    elif case.opset > 23 and case.pick(False, True):
        operands.append(case.given(case.random.integers(1, keys + 1, batch)))
    outputs = "y keys values" if past else "y"
    if case.pick(False, True):
        outputs = f"{outputs} scores" if past else "y - - scores"
        attributes["qk_matmul_output_mode"] = case.pick(0, 1, 2, 3)
    return operands, outputs, attributes


@seeds(40)
def test_attention(seed):
    case = Case(seed, opset=23 + seed % 2)
    operands, outputs, attributes = attention(case)
    case.add("Attention", *operands, outputs=outputs, **attributes)
    assert types_of(case.check()).split().count("Attention") == 1


@seeds(12)
def test_attention_in_a_window(seed):
    """Against ONNX's reference, since not every ONNX Runtime has this opset."""
    case = Case(seed, opset=25)
    operands, _, attributes = attention(case)
    attributes["left_window_size"] = case.pick(-1, 0, 1)
    attributes["right_window_size"] = -1 if attributes["is_causal"] else case.pick(0, 1)
    case.add("Attention", *operands, **attributes)
    case.check({"y": ReferenceEvaluator(case.save()).run(None, case.feeds)[0]})


@seeds(16)
def test_a_convolution_with_computed_filters(seed):
    case, op = Case(seed), ["Conv", "ConvTranspose"][seed % 2]
    axes, (groups, channels, filters) = case.pick(1, 2, 3), case.sizes(3, most=2)
    x = case.floats(2, groups * channels, *case.sizes(axes, 5, 6))
    ends = (groups * filters, channels) if op == "Conv" else (groups * channels, filters)
    stored = case.pick(False, False, True)
    w = case.add("Tanh", case.floats(*ends, *case.sizes(axes, most=3), stored=stored), outputs="w")
    bias = case.add("Neg", case.floats(groups * filters), outputs="b")
    attributes = {name: case.sizes(axes, most=2) for name in ("strides", "dilations")}
    attributes["pads"] = case.sizes(2 * axes, 0, 1)
    case.add(op, x, w, bias, group=groups, **attributes)
    assert types_of(case.check()).split()[-1].startswith("Dynamic")


@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        ("Einsum", [(2, 3), (4, 5)], {"equation": "ij,jk->ik"}),
        ("Einsum", [(2, 3)], {"equation": "ij->ii"}),
        ("Attention", [(1, 3, 2, 4), (1, 2, 2, 4), (1, 2, 2, 4)], {}),
        ("Attention", [(1, 1, 2, 4)] * 3 + [(3, 2)], {}),
        ("GridSample", [(2, 1, 3, 3), (1, 2, 2, 2)], {}),
    ],
)
def test_shapes_that_do_not_fit_are_refused_at_their_node(op, shapes, attributes):
    case = Case(opset=23)
    case.add(op, *(case.floats(*shape) for shape in shapes), **attributes)
    with pytest.raises(layertime.InputError, match=rf"node y \({op}\) cannot run"):
        layertime.inspect(case.save())
