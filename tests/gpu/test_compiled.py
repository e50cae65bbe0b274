"""What NVRTC makes of our kernels. Elsewhere the simulator runs them without compiling them."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layertime.backends.cuda.sources import Variant, declarations, source
from layertime.graph.planner import make_plan
from layertime.options.records import LAYOUTS, DeviceOptions, NetOptions
from layertime.readers.loading import load_spec
from layertime.verify.cases import CASES, FUSED_CASES
from layertime.verify.layer import layer_agreement
from tests.helpers import FORCE, conv, inputs, layer, plan_of
from tests.layers.cases import one, own

ELEMENTWISE = {"activate", "activate_backward", "dropout", "scale_shift", "lrn", "lrn_ratios"}
ELEMENTWISE |= {"lrn_backward"}
ALONG_CHANNELS = {"max_pool", "max_pool_backward", "row2im", "column_sums"}


@pytest.fixture
def benchmark(card):
    from benchmarks import kernels  # it imports CuPy, which must come after the card

    return kernels


def launched(benchmark, spec, batch=None, precision="fp32", fuse=False, **options):
    backward = "none" if precision == "int8" else "full"
    plan = make_plan(spec, NetOptions(batch=batch, backward=backward, fuse=fuse))
    return benchmark.launched(
        plan, DeviceOptions(gpu=0, conv="im2col", precision=precision, **options)
    )


def assert_lean(variant, code):
    found = (code.spilled_bytes, code.stack_bytes, code.divisions, code.warnings)
    assert found == (0, 0, 0, 0), (variant, code)


@pytest.mark.parametrize(("precision", "layout"), [("fp32", "nchw"), ("fp16", "nhwc")])
def test_caffenet_moves_16_bytes_and_neither_spills_nor_divides(benchmark, precision, layout):
    spec = load_spec("caffenet")
    variants = launched(benchmark, spec, 8, precision=precision, layout=layout)
    assert {variant.name for variant in variants} > ELEMENTWISE
    for variant in variants:
        code = benchmark.compile_program(variant.program())
        assert_lean(variant, code)
        if variant.name in ELEMENTWISE | (ALONG_CHANNELS if layout == "nhwc" else set()):
            assert code.widest_load == 128, variant
        if variant.name in {
            *ELEMENTWISE,
            "im2col",
            "col2im",
            "im2row",
            "row2im",
            "max_pool_backward",
        }:
            assert code.widest_store == 128, variant


@pytest.mark.parametrize(
    ("precision", "architecture", "index_bits"),
    [("fp16", 75, 32), ("fp32", 75, 64), ("fp64", 90, 32)],
)
def test_every_kernel_compiles(benchmark, precision, architecture, index_bits):
    examples = {}
    for spec in [*(case.spec() for case in CASES + FUSED_CASES), load_spec("lenet")]:
        for layout in LAYOUTS:
            variants = launched(benchmark, spec, precision=precision, fuse=True, layout=layout)
            examples |= {variant.name: variant for variant in variants}
    bits = examples["activate"].storage_bits
    examples["join_slices"] = Variant("join_slices", bits, index_bits, (8,))
    for name, (_, parameters) in declarations().items():
        if not any(parameter.is_fixed for parameter in parameters):
            examples[name] = Variant(name, bits, index_bits, ())
    assert examples.keys() == {name for name, (file, _) in declarations().items() if file != "int8"}
    entries = defaultdict(str)  # a file's kernels share a program, since parsing takes longest
    for variant in examples.values():
        program = variant._replace(index_bits=index_bits).program()
        code, opening, entry = program.rpartition('extern "C"')
        entries[declarations()[variant.name].file, code] += opening + entry
    for (file, code), entry_points in entries.items():
        assert_lean(file, benchmark.compile_program(code + entry_points, architecture))


@pytest.mark.parametrize(
    ("layout", "architecture", "index_bits"), [("nchw", 75, 64), ("nhwc", 90, 32)]
)
def test_every_int8_kernel_compiles_and_moves_16_bytes(benchmark, layout, architecture, index_bits):
    names = {name for name, (file, _) in declarations().items() if file == "int8"}
    found = launched(benchmark, load_spec("caffenet"), 8, "int8", layout=layout)
    layers = {variant: user for variant, user in found.items() if variant.name in names}
    # These two are launched only for cuDNN and in set-up.
    [like] = [v for v, user in layers.items() if (v.name, user) == ("dequantize", "conv2")]
    layers[like._replace(name="dequantize_floats")] = "conv2"
    layers[Variant("survey", 32, 32, (4,))] = ""
    assert {variant.name for variant in layers} == names
    for variant, user in layers.items():
        program = variant._replace(index_bits=index_bits).program()
        code = benchmark.compile_program(program, architecture)
        assert_lean(variant, code)
        assert 128 in (code.widest_load, code.widest_store), variant
        if layout == "nhwc" and user not in ("conv1", ""):  # three channels fill no pack
            assert code.widest_load == code.widest_store == 128, variant


def test_every_formula_and_operation_compiles(benchmark):
    """With its choice left to run time, one program holds every case."""
    for files, call in (
        (("formulas",), "value_of(n, s, *x) + kernels::slope_of(n, s, x[1], x[2])"),
        (("views", "thread_groups", "strided"), "result_of(n, x[0], x[1], x[2])"),
    ):
        entry = 'extern "C" __global__ void all(wide* x, int n, Settings s)'
        entry += f"{{ *x = kernels::{call}; }}"
        for bits in (32, 64):
            assert_lean(files, benchmark.compile_program(source(files, bits, 32) + entry))


ATTENTION, WIDE_MAPS = (2, 4, 64, 64), (2, 32, 16, 16)
IN_PACKS = [
    one("Mish", x=WIDE_MAPS),
    one("BatchNorm", x=WIDE_MAPS) + layer("Scale", "y", "s") + layer("PReLU", "s", "z"),
    one("Mul", a=WIDE_MAPS, b=(2, 32, 1, 1)) + layer("PReLU", "y", "z"),
    own("Softmax", "axis: 3", x=ATTENTION),
    one("LayerNorm", x=(2, 50, 768)),
    one("Upsample", x=WIDE_MAPS),
]
PACKING = {"activate", "activate_backward", "chain_forward", "chain_sums", "chain_backward"}
PACKING |= {"map_values", "reduce_values", "softmax", "softmax_backward", "gather"}
PACKING |= {"standardize", "standardize_backward"}


def test_the_general_kernels_load_16_bytes(benchmark):
    options, found = DeviceOptions(gpu=0, precision="fp16", layout="nhwc"), {}
    for text in IN_PACKS:
        variants = benchmark.launched(plan_of(FORCE + text, fuse=True), options)
        found |= {variant.name: variant for variant in variants}
    for name in PACKING:
        code = benchmark.compile_program(found[name].program())
        assert_lean(found[name], code)
        assert code.widest_load == 128, found[name]


def test_cupy_itself_compiles_fp16_kernels(card, monkeypatch):
    """Unlike the benchmark, it must find cuda_fp16.h on its own."""
    import cupy

    from layertime.backends.cuda.launcher import compiled

    monkeypatch.setenv("SIMULATED_NVRTC", "1")
    saved = []  # in the place of CuPy's cache on disk
    cache = SimpleNamespace(load=lambda _: None, save=lambda _, code, source: saved.append(code))
    monkeypatch.setattr(cupy.cuda.compiler, "_kernel_cache_backend", cache)
    monkeypatch.setattr("layertime.backends.cuda.launcher.compiled", compiled.__wrapped__)
    cupy.clear_memo()
    text = FORCE + inputs(x=(2, 3, 5, 5)) + conv("x", "y")
    plan = plan_of(text)
    assert layer_agreement(plan, plan.steps[-1], DeviceOptions(gpu=0, precision="fp16")).passed
    code = b"".join(saved)
    assert all(f".text.{name}".encode() in code for name in ("im2col", "scale_shift"))


def test_the_benchmark_sees_what_it_looks_for(benchmark):
    code = benchmark.compile_program("""
        extern "C" __global__ void poor(const int* x, int* y, int n) {
          int table[64];
          for (int i = 0; i < 64; i++) table[x[i]] = n + i;
          y[threadIdx.x / n] = table[x[threadIdx.x % 55]];
        }""")
    assert (code.divisions, code.widest_load, code.stack_bytes) == (1, 32, 256)


def test_a_deep_net_shares_its_compiled_kernels(benchmark):
    variants = launched(benchmark, load_spec("resnet50"), 2)
    assert len(variants) < 70
    assert sum(variant.name == "activate" for variant in variants) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_dense_block_compiles_nothing_more_as_its_channels_grow(benchmark, layout):
    def variants(units):
        text = FORCE + inputs(x0=(2, 64, 7, 7))
        for i in range(units):
            text += f'layer {{ name: "n{i}" type: "BatchNorm" bottom: "x{i}" top: "n{i}" }}'
            text += conv(f"n{i}", f"c{i}", "num_output: 32 kernel_size: 1")
            text += f"""layer {{ name: "x{i + 1}" type: "Concat" top: "x{i + 1}"
                                 bottom: "x{i}" bottom: "c{i}" }}"""
        return benchmark.launched(plan_of(text), DeviceOptions(gpu=0, layout=layout)).keys()

    assert variants(1) == variants(6)


@given(st.sampled_from([32, 64]), st.data())
def test_a_divisor_gives_the_exact_quotient_of_any_index(card, bits, data):
    from layertime.backends.cuda.launcher import divisor_argument

    most = 2 ** (bits - 1) - 1
    value = data.draw(st.integers(1, 5000) | st.integers(1, most))
    _, multiplier, shift = divisor_argument(value, bits).item()
    last_multiple = most - most % value
    for n in (0, value - 1, value, last_multiple - 1, last_multiple, most):
        assert ((n * multiplier >> bits) + n) % 2**bits >> shift == n // value
