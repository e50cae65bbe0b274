"""Operators that find places, or read and write at them, against ONNX Runtime."""

import numpy as np
import pytest

import layertime
from tests.readers.onnx.graphs import types_of
from tests.readers.onnx.single_nodes import Case, seeds


def with_ties(case, shape):
    return case.given(case.random.integers(0, 3, shape).astype(np.float32))


def any_axis(case, shape):
    return int(case.random.integers(-len(shape) if case.opset > 10 else 0, len(shape)))


@seeds(16)
def test_arg_max_and_min(seed):
    case = Case(seed, opset=[7, 11, 12, 18][seed % 4])
    shape, op = case.sizes(case.pick(1, 2, 4), most=5), case.pick("ArgMax", "ArgMin")
    last = case.pick(0, 1) if case.opset > 11 else None
    axis, keeps = case.pick(None, any_axis(case, shape)), case.pick(None, 0, 1)
    case.add(op, with_ties(case, shape), axis=axis, keepdims=keeps, select_last_index=last)
    assert types_of(case.check(slopes=False)) == op


@seeds(16)
def test_top_k(seed):
    case = Case(seed, opset=[9, 10, 11, 24][seed % 4])
    shape, ties = case.sizes(case.pick(1, 2, 4), most=5), case.pick(False, True)
    x, axis = with_ties(case, shape) if ties else case.floats(*shape), any_axis(case, shape)
    k = int(case.random.integers(shape[axis])) + 1
    if case.opset < 10:
        case.add("TopK", x, outputs="y places", axis=axis, k=k)
    else:
        largest = case.pick(0, 1) if case.opset > 10 else None
        case.add("TopK", x, case.given([k], True), outputs="y places", axis=axis, largest=largest)
    case.check(slopes=not ties)


@seeds(12)
def test_gather_with_computed_indices(seed):
    case = Case(seed)
    shape = case.sizes(case.pick(1, 3))
    axis = any_axis(case, shape)
    x = case.floats(*shape, stored=case.pick(False, True))
    indices = case.random.integers(-shape[axis], shape[axis], case.sizes(case.pick(0, 1, 2)))
    case.add("Gather", x, case.given(indices.astype(case.pick(np.int32, np.int64))), axis=axis)
    assert "DynamicGather" in types_of(case.check())


def element_indices(case, shape, axis):
    sizes = [int(case.random.integers(length)) + 1 for length in shape]
    sizes[axis] = case.pick(1, 6)
    return case.random.integers(-shape[axis], shape[axis], sizes)


def tuple_indices(case, shape, shared=0):
    lengths = np.array(shape[shared : case.random.integers(shared, len(shape)) + 1])
    outer = shape[:shared] + case.sizes(case.pick(0, 1, 2))
    return case.random.integers(-lengths, lengths, (*outer, len(lengths)))


@seeds(12)
def test_gather_elements(seed):
    case = Case(seed, opset=[11, 13][seed % 2])
    shape = case.sizes(case.pick(1, 2, 4))
    x, axis = case.floats(*shape), any_axis(case, shape)
    indices = case.given(element_indices(case, shape, axis), case.pick(False, True))
    case.add("GatherElements", x, indices, axis=axis)
    case.check()


@seeds(16)
def test_gather_nd(seed):
    case = Case(seed, opset=[11, 12, 13, 13][seed % 4])
    shape = case.sizes(case.pick(3, 4))
    shared = case.pick(0, 1, 2) if case.opset > 11 else None
    x, indices = case.floats(*shape), tuple_indices(case, shape, shared or 0)
    case.add("GatherND", x, case.given(indices, case.pick(False, True)), batch_dims=shared)
    case.check()


REDUCTIONS = [(11, None), (16, "none"), (16, "add"), (16, "mul"), (18, "max"), (18, "min")]


@seeds(5)
@pytest.mark.parametrize(("opset", "reduction"), REDUCTIONS)
def test_scatter_nd(seed, opset, reduction):
    case = Case(seed, opset)
    shape = case.sizes(case.pick(1, 3))
    x, indices = case.floats(*shape), tuple_indices(case, shape)
    updates = case.floats(*indices.shape[:-1], *shape[indices.shape[-1] :])
    indices = case.given(indices, case.pick(False, True))
    case.add("ScatterND", x, indices, updates, reduction=reduction)
    case.check()


@seeds(3)
@pytest.mark.parametrize(("opset", "reduction"), [(10, None), *REDUCTIONS])
def test_scatter_elements(seed, opset, reduction):
    case = Case(seed, opset)
    shape = case.sizes(case.pick(1, 3))
    x, axis = case.floats(*shape), any_axis(case, shape)
    indices = element_indices(case, shape, axis)
    operands = x, case.given(indices), case.floats(*indices.shape)
    case.add(
        "ScatterElements" if opset > 10 else "Scatter", *operands, axis=axis, reduction=reduction
    )
    case.check()


def test_a_product_with_zeros_among_its_factors():
    case, factors = Case(), np.float32([0, -2, 3, 0, 0, 5, -1])
    operands = case.floats(3), case.given([0, 0, 0, 1, 1, 1, 2]), case.given(factors)
    case.add("ScatterElements", *operands, reduction="mul")
    case.check()


@pytest.mark.parametrize("op", ["GatherElements", "GatherND"])
def test_a_stored_index_outside_its_axis_is_refused(op):
    case = Case()
    case.add(op, case.floats(3, 2), case.given([[3, 0]], True))
    with pytest.raises(layertime.InputError, match="an index lies outside"):
        layertime.inspect(case.save())


def test_synthetic_indices_cover_their_own_axes():
    case = Case()
    x, indices = case.floats(3, 7, 2), case.given(np.zeros((200, 2), int))
    case.add("GatherND", x, indices)
    values = layertime.Net(case.save()).blobs[indices].data
    assert [set(column) for column in values.T] == [set(range(3)), set(range(7))]


@pytest.mark.parametrize("wild", [np.nan, np.inf, -np.inf, 1e30, -9])
@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND", "GridSample"])
def test_no_value_reads_astray(op, wild):
    case = Case()
    x = case.floats(1, 2, 3, 3)
    case.add(op, x, where := case.given(np.zeros((1, 2, 2, 2), "f" if op[1] == "r" else int)))
    net = layertime.Net(case.save())
    net.blobs[where].data[...] = wild
    y = net.forward()["y"]
    assert np.isin(y[~np.isnan(y)], [0, *net.blobs[x].data.flat]).all()


@pytest.mark.parametrize("aligns", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("opset", "mode", "axes"),
    [
        *[(16, mode, 2) for mode in (None, "bilinear", "nearest", "bicubic")],
        *[(20, "linear", 3), (20, "nearest", 3), (22, "cubic", 2)],
    ],
)
def test_grid_sample(opset, mode, axes, padding, aligns):
    case = Case([opset, len(mode or ""), len(padding), aligns], opset)
    x = case.floats(2, 3, *case.sizes(axes, most=5))
    grid = case.floats(2, *case.sizes(axes, least=3), axes, scale=case.pick(1.5, 4))
    case.add("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=aligns)
    case.check()


@pytest.mark.parametrize("aligns", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_points_halfway_between_two_pixels(padding, aligns):
    case, places = Case(opset=20), np.arange(-3, 3, 0.125, np.float32)
    x, grid = case.floats(1, 1, 4, 5), case.given(np.stack(np.meshgrid(places, places), -1)[None])
    case.add("GridSample", x, grid, mode="nearest", padding_mode=padding, align_corners=aligns)
    case.check(slopes=False)


def test_an_unknown_mode_is_refused_by_name():
    case = Case(opset=20)
    case.add("GridSample", case.floats(1, 1, 2, 2), case.floats(1, 2, 2, 2), mode="lanczos")
    with pytest.raises(layertime.InputError, match="unsupported: GridSample with the mode lanczos"):
        layertime.inspect(case.save())
