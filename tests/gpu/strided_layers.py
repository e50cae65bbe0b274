"""Random layers for the GPU's general kernels. Each family gives a list: one of each kind."""

from hypothesis import strategies as st

from layertime.spec.schema import members
from tests.backends.geometries import between
from tests.graph.fusable import KINKED, SMOOTH
from tests.layers.cases import one, own

ACTIVATIONS = [
    *SMOOTH,
    *KINKED,
    ("Threshold", "threshold_param { threshold: 0.25 }"),
    ("HardSigmoid", "hard_sigmoid_param { alpha: 0.5 beta: 0.25 }"),
    ("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }"),
    ("Log", "log_param { base: 10 scale: 2 shift: 3 }"),
    *(("Power", f"power_param {{ power: {p} scale: 2 shift: 3 }}") for p in (0, 0.5, -1.5, 3)),
]
# Sizes that packs do and do not divide, and some that take more than a warp or a tile.
SIZES = st.sampled_from([1, 2, 3, 4, 5, 8, 8, 16, 24, 37, 72])
MOST_VALUES = 12_000


@st.composite
def shapes(draw, ranks=(1, 2, 3, 4, 4, 4, 5), most=MOST_VALUES):
    sizes = []
    for _ in range(draw(st.sampled_from(ranks))):
        sizes.append(max(min(draw(SIZES), most), 1))
        most //= sizes[-1]
    return tuple(draw(st.permutations(sizes)))


def images(most=MOST_VALUES):
    return shapes([4], most)


def choice(*options):
    return st.sampled_from(options)


def axis_of(shape):
    return between(0, len(shape) - 1)


def axes_of(shape):
    return st.lists(axis_of(shape), min_size=1, unique=True)


@st.composite
def broadcast_from(draw, shape):
    kept = shape[draw(choice(0, 0, 0, 1, 2)) :]
    return tuple(draw(choice(size, size, 1)) for size in kept)


@st.composite
def arithmetic(draw):
    shape = draw(shapes())
    a, b = draw(broadcast_from(shape)), draw(broadcast_from(shape))
    axis = draw(axis_of(shape))
    covered = shape[axis : axis + draw(between(1, 3))]
    maps = draw(shapes([2, 3, 4, 4]))
    binary = [one(kind, a=a, b=b) for kind in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min")]
    return [
        *binary,
        own("Expand", f"shape {{ dim: {list(shape)} }}", x=a),
        own("Bias", f"axis: {axis} num_axes: {len(covered)}", x=shape),
        own("Bias", f"axis: {axis}", x=shape, b=covered),
        own("Scale", f"axis: {axis} bias_term: {draw(st.booleans())}", x=shape, s=covered),
        one("Axpy", a=maps[:2] + (1, 1) * draw(st.booleans()), x=maps, z=maps),
    ]


@st.composite
def reductions(draw):
    shape = draw(shapes())
    listed = f"axis: {draw(axes_of(shape))} keep_dims: {draw(st.booleans())}"
    trailing = f"axis: {draw(axis_of(shape))} coeff: -0.5"
    return [
        *(own("Reduce", f"operation: {op} {listed}", x=shape) for op in members("ReduceOp")),
        *(
            own("Reduction", f"operation: {op} {trailing}", x=shape)
            for op in ("SUM", "MEAN", "ASUM", "SUMSQ")
        ),
    ]


@st.composite
def normalizations(draw):
    """Sets of two values are left out: their gradient is nothing but rounding."""
    shape = tuple(max(size, 3) for size in draw(shapes([3, 4, 4, 4, 5], most=3000)))
    axis, maps = draw(axis_of(shape)), (*shape, 1)[:4]
    terms = f"scale_term: {draw(st.booleans())} bias_term: {draw(st.booleans())} eps: 0.01"
    groups = draw(choice(*(n for n in range(1, 9) if shape[1] % n == 0)))
    flags = f"across_channels: {draw(st.booleans())} normalize_variance: {draw(st.booleans())}"
    within = f"norm_region: WITHIN_CHANNEL local_size: {draw(choice(1, 3, 5))} alpha: 0.7"
    return [
        own("Softmax", f"axis: {axis}", x=shape),
        own("LogSoftmax", f"axis: {axis}", x=shape),
        own("LayerNorm", f"axis: {axis} num_axes: {draw(choice(1, -1))} {terms}", x=shape),
        own("GroupNorm", f"group: {groups} {terms}", x=shape),
        own("InstanceNorm", terms, x=shape),
        own("MVN", f"{flags} eps: 0.1", x=maps),
        own("LRN", within, x=maps),
    ]


@st.composite
def products(draw):
    stack = tuple(draw(st.lists(between(1, 3), max_size=3)))
    rows, depth, columns = (draw(between(1, 9)) for _ in range(3))
    a, b = (draw(broadcast_from(stack)) + sizes for sizes in ((rows, depth), (depth, columns)))
    pairs = [(a, b), (a, (depth,)), ((depth,), b), (stack + a[-2:], b), (a, stack + b[-2:])]
    return [one("MatMul", a=first, b=second) for first, second in pairs]


@st.composite
def transposes(draw):
    shape, (n, c, h, w), side = draw(shapes()), draw(images(most=1000)), draw(between(1, 3))
    order = list(draw(st.permutations(range(len(shape)))))
    blocks = f"block_size: {side} mode: {draw(choice('DCR', 'CRD'))}"
    return [
        one("Flatten", x=(n, c, h, w)),
        own("Reshape", f"shape {{ dim: {[n, c, h, w]} }}", x=(n, c * h, w)),
        own("Permute", f"order: {order}", x=shape),
        own("Transpose", f"dim: {order}", x=shape),
        own("ShuffleChannel", f"group: {side}", x=(n, c * side, h, w)),
        own("DepthToSpace", blocks, x=(n, c * side**2, h, w)),
        own("SpaceToDepth", blocks, x=(n, c, h * side, w * side)),
        own("Reorg", f"stride: {side} reverse: true", x=(n, c * side**2, h, w)),
    ]


@st.composite
def gathers(draw):
    shape, maps = draw(shapes(most=400)), draw(images(most=1000))
    axes, axis = draw(axes_of(shape)), draw(axis_of(shape))
    begin, end = ([draw(choice(0, 0, 1, 3, -((n - 1) // 2))) for n in shape] for _ in range(2))
    mode = draw(choice("CONSTANT", "REFLECT", "EDGE", "WRAP"))
    resizing = f"axis: {axes[:3]} size: {[draw(between(1, 12)) for _ in axes[:3]]} "
    resizing += f"mode: {draw(choice('NEAREST', 'LINEAR'))} "
    resizing += f"coordinates: {draw(choice('HALF_PIXEL', 'ALIGN_CORNERS', 'ASYMMETRIC'))}"
    size = f"height: {draw(between(1, 12))} width: {draw(between(1, 12))}"
    length, smaller = shape[axis], tuple(max(n - 2, 1) for n in shape)
    backwards = f"axis: {axis} start: {length - 1} count: {(length + 1) // 2} step: -2"
    places = draw(st.lists(between(0, length - 1), min_size=1, max_size=5))
    return [
        own("Pad", f"mode: {mode} value: 1.5 begin: {begin} end: {end}", x=shape),
        own("Resize", resizing, x=shape),
        own("Interp", f"{size} pad_beg: {-(min(maps[2:]) > 1)}", x=maps),
        own("Upsample", f"scale_h: {draw(between(1, 3))} scale_w: 2", x=maps),
        own("Crop", f"axis: {axis} offset: {int(min(shape) > 1)}", x=shape, like=smaller),
        own("StridedSlice", backwards, x=shape),
        own("Reverse", f"axis: {axes}", x=shape),
        own("Gather", f"axis: {axis} index: {places}", x=shape),
    ]


@st.composite
def sequences_and_clips(draw):
    def each_axis(low, high):
        return [draw(between(low, high)) for _ in range(axes)]

    axes, groups = draw(choice(1, 3, 3)), draw(between(1, 3))
    kernel, size = each_axis(1, 3), each_axis(5, 40 if axes == 1 else 8)
    stride, pad = [draw(between(1, k)) for k in kernel], [draw(between(0, k - 1)) for k in kernel]
    window = f"kernel_size: {kernel} stride: {stride} pad: {pad}"
    shape = (draw(between(1, 3)), groups * draw(choice(1, 2, 4)), *size)
    filters = f"num_output: {groups * draw(between(1, 3))} group: {groups}"
    return [
        own("Convolution", f"{window} {filters} dilation: {each_axis(1, 2)}", x=shape),
        own("Deconvolution", f"{window} {filters}", x=shape),
        own("Pooling", f"{window} pool: MAX", x=shape),
        own("Pooling", f"{window} pool: AVE exclude_pad: {draw(st.booleans())}", x=shape),
        own("Pooling", "pool: AVE global_pooling: true", x=shape),
    ]
