"""Layers whose work has been counted by hand."""

from tests.helpers import conv, dense, inputs, layer
from tests.layers.cases import MAPS, SCORES, SEQUENCE, one, own, pooling
from tests.layers.other_cases import CONSTANT

N = 240  # the values in MAPS: 2 images, 4 channels, 5 × 6 pixels
X = inputs(x=MAPS)
BY_ROW = {"a": MAPS, "b": (6,)}
BORDERS = "begin: [0, 0, -1, 1] end: [0, 0, 0, 2]"

# Each: the net, then (FLOPs, values read or written) forward, and backward with every gradient.
CASES = {
    "ReLU": (one("ReLU"), (N, 2 * N), (N, 3 * N)),
    "Mish": (one("Mish"), (8 * N, 2 * N), (16 * N, 3 * N)),
    "Power, a copy": (one("Power"), (0, 2 * N), (0, 2 * N)),
    "Power, linear": (own("Power", "scale: 2 shift: 1"), (2 * N, 2 * N), (N, 2 * N)),
    "Power, cubed": (own("Power", "power: 3 shift: 1"), (2 * N, 2 * N), (4 * N, 3 * N)),
    "PReLU": (one("PReLU"), (3 * N, 2 * N + 4), (5 * N, 3 * N + 4 + 4)),
    "Dropout": (one("Dropout"), (2 * N, 2 * N), (2 * N, 2 * N)),
    "Dropout, testing": (one("Dropout", "phase: TEST"), (0, 2 * N), (0, 2 * N)),
    "Dropout, testing in place": (
        X + layer("AbsVal", "x", "y") + layer("Dropout", "y", "y", "phase: TEST"),
        (0, 0),
        (0, 0),
    ),
    "Eltwise sum": (one("Eltwise", a=MAPS, b=MAPS, c=MAPS), (2 * N, 4 * N), (0, 4 * N)),
    "Eltwise product": (
        one("Eltwise", "eltwise_param { operation: PROD }", a=MAPS, b=MAPS),
        (N, 3 * N),
        (2 * N, 5 * N),
    ),
    "Bias": (one("Bias"), (N, 2 * N + 4), (N, 2 * N + 4)),
    "Bias in place": (one("Bias", tops="x"), (N, 2 * N + 4), (N, N + 4)),
    "Scale": (
        one("Scale", "scale_param { bias_term: true }"),
        (2 * N, 2 * N + 8),
        (4 * N, 3 * N + 4 + 8),
    ),
    "Axpy": (one("Axpy", a=(2, 4, 1, 1), x=MAPS, z=MAPS), (2 * N, 3 * N + 8), (3 * N, 4 * N + 16)),
    "Reduction": (one("Reduction", "reduction_param { axis: 2 }"), (N, N + 8), (N, N + 8)),
    "BatchNorm": (one("BatchNorm"), (5 * N, 2 * N + 9), (7 * N, 3 * N)),
    "BatchNorm, stored": (one("BatchNorm", "phase: TEST"), (2 * N, 2 * N + 9), (N, 2 * N)),
    "LRN": (one("LRN"), (9 * N, 2 * N), (12 * N, 3 * N)),
    "Softmax": (one("Softmax"), (5 * N, 2 * N), (4 * N, 3 * N)),
    # y is 2×6×3×4 = 144 values, each from 2 × 9 terms. There are 108 weights and 6 biases.
    "Convolution": (
        X + conv("x", "y", "num_output: 6 kernel_size: 3 group: 2"),
        (2 * 144 * 18, N + 114 + 144),
        (4 * 144 * 18, 144 + N + 108 + N + 114),
    ),
    # Stride 2 reads 3 × 3 of each map's 30 pixels. y is 2×5×3×3 = 90 values.
    "Convolution, 1×1 strided": (
        X + conv("x", "y", "num_output: 5 kernel_size: 1 stride: 2 bias_term: false"),
        (2 * 90 * 4, 72 + 20 + 90),
        (4 * 90 * 4, 90 + 72 + 20 + N + 20),
    ),
    # Each input value meets 3 × 4 weights. y is 2×3×10×12 = 720 values.
    "Deconvolution": (
        X + conv("x", "y", "num_output: 3 kernel_size: 2 stride: 2", kind="Deconvolution"),
        (2 * N * 12, N + 51 + 720),
        (4 * N * 12, 720 + N + 48 + N + 51),
    ),
    "InnerProduct": (
        X + dense("x", "y", 7),
        (2 * 14 * 120, N + 847 + 14),
        (4 * 14 * 120, 14 + N + 840 + N + 847),
    ),
    # Six indices fetch six rows of 3. The gradient is the whole table, nearly all zeros.
    "Embed": (
        one("Embed", "embed_param { num_output: 3 input_dim: 1000 }", x=(2, 3)),
        (18, 6 + 18 + 3 + 18),
        (18, 18 + 6 + 3003),
    ),
    # 2×2 windows with stride 2 give 2×4×3×3 = 72 outputs.
    "max pooling": (pooling("kernel_size: 2 stride: 2"), (4 * 72, N + 72), (72, 2 * 72 + N)),
    "average pooling": (
        pooling("pool: AVE kernel_size: 2 stride: 2"),
        (4 * 72, N + 72),
        (4 * 72, 72 + N),
    ),
    # 3 steps of 2 streams. W is 12×4 and U 12×3; x holds 24 values, cont 6 and h 18.
    "LSTM": (
        one("LSTM", "recurrent_param { num_output: 3 }", **SEQUENCE),
        (2 * 6 * (48 + 36), 24 + 6 + 96 + 18),
        (4 * 6 * (48 + 36), 18 + 6 + (48 + 24) + (36 + 18) + 24 + 96),
    ),
    "Upsample": (one("Upsample"), (0, 5 * N), (4 * N, 5 * N)),
    "Split": (one("Split", tops="a b c"), (0, 0), (2 * N, 4 * N)),
    "Concat": (one("Concat", a=MAPS, b=(2, 1, 5, 6)), (0, 600), (0, 600)),
    "BatchReindex": (one("BatchReindex", x=(50, 7), i=(3,)), (0, 3 + 21 + 21), (0, 3 + 21 + 350)),
    "Crop": (one("Crop", x=MAPS, like=(9, 9, 2, 2)), (0, 32 + 32), (0, 32 + N)),
    "Reshape": (one("Flatten"), (0, 2 * N), (0, 2 * N)),
    "SoftmaxWithLoss": (one("SoftmaxWithLoss", **SCORES), (60, 12 + 3 + 1), (24, 1 + 15 + 12)),
    "EuclideanLoss": (one("EuclideanLoss", a=MAPS, b=MAPS), (3 * N, 2 * N + 1), (2 * N, 4 * N + 1)),
    "Accuracy": (one("Accuracy", **SCORES), (12, 12 + 3 + 1), None),
    # One box for each of 9 cells: four corners and four variances.
    "PriorBox": (
        one("PriorBox", "prior_box_param { min_size: 4 }", x=(1, 99, 3, 3), data=(1, 3, 90, 90)),
        (72, 72),
        None,
    ),
    "HardSigmoid": (one("HardSigmoid"), (4 * N, 2 * N), (4 * N, 3 * N)),
    "HardSwish": (one("HardSwish"), (5 * N, 2 * N), (6 * N, 3 * N)),
    "Erf": (one("Erf"), (4 * N, 2 * N), (4 * N, 3 * N)),
    "GELU": (one("GELU"), (8 * N, 2 * N), (16 * N, 3 * N)),
    "LogSoftmax": (one("LogSoftmax"), (5 * N, 2 * N), (4 * N, 3 * N)),
    # The second bottom has 6 values, and its gradient takes N additions more than the first's.
    "Add": (one("Add", **BY_ROW), (N, 2 * N + 6), (N, 2 * N + 6)),
    "Add, same shapes": (one("Add", a=MAPS, b=MAPS), (N, 3 * N), (0, 3 * N)),
    "Sub": (one("Sub", **BY_ROW), (N, 2 * N + 6), (2 * N, 2 * N + 6)),
    "Mul": (one("Mul", **BY_ROW), (N, 2 * N + 6), (3 * N, 3 * N + 12)),
    "Div": (one("Div", **BY_ROW), (N, 2 * N + 6), (5 * N, 3 * N + 12)),
    "Pow": (one("Pow", **BY_ROW), (N, 2 * N + 6), (8 * N, 3 * N + 12)),
    "Max": (one("Max", **BY_ROW), (N, 2 * N + 6), (5 * N, 3 * N + 12)),
    "Min": (one("Min", **BY_ROW), (N, 2 * N + 6), (5 * N, 3 * N + 12)),
    # y is 2×4×5×3 = 120 values, each from 6 terms. The second bottom has 72 values.
    "MatMul": (
        one("MatMul", a=MAPS, b=(4, 6, 3)),
        (2 * 120 * 6, N + 72 + 120),
        (4 * 120 * 6, 120 + 2 * (N + 72)),
    ),
    "Reduce, sum": (own("Reduce", "axis: [2, 3]"), (N, N + 8), (0, 8 + N)),
    "Reduce, mean": (own("Reduce", "axis: [2, 3] operation: MEAN"), (N, N + 8), (8, 8 + N)),
    "Reduce, max": (own("Reduce", "operation: MAX"), (N, N + 1), (3 * N + 1, 2 * N + 2)),
    "Reduce, L2": (own("Reduce", "operation: L2"), (2 * N, N + 1), (N + 1, 2 * N + 2)),
    "LayerNorm": (one("LayerNorm"), (7 * N, 2 * N + 12), (11 * N, 3 * N + 6 + 12)),
    "GroupNorm": (own("GroupNorm", "group: 2"), (7 * N, 2 * N + 8), (11 * N, 3 * N + 4 + 8)),
    "InstanceNorm, bare": (
        own("InstanceNorm", "scale_term: false bias_term: false"),
        (5 * N, 2 * N),
        (7 * N, 3 * N),
    ),
    # 2×4×4×6 = 192 values are kept, and y has 2×4×4×9 = 288.
    "Pad": (own("Pad", BORDERS), (0, 192 + 288), (0, 192 + N)),
    "Pad, reflected": (own("Pad", f"{BORDERS} mode: REFLECT"), (0, 192 + 288), (96, 288 + N)),
    "StridedSlice": (own("StridedSlice", "axis: 3 start: 0 count: 2"), (0, 160), (0, 80 + N)),
    "Gather": (own("Gather", "axis: 1 index: [0, 3]"), (0, 120 + 120), (0, 120 + N)),
    "Gather, repeats": (own("Gather", "axis: 1 index: [3, 3]"), (0, 60 + 120), (120, 120 + N)),
    "Expand": (
        own("Expand", "shape { dim: [0, 0, 0, 0] }", x=(6,), like=MAPS),
        (0, 6 + N),
        (N, N + 6),
    ),
    # It makes 2N values along one axis, and then 4N along the other.
    "Resize, linear": (
        own("Resize", "axis: [2, 3] scale: [2, 2] mode: LINEAR"),
        (3 * 6 * N, 5 * N),
        (4 * 6 * N, 5 * N),
    ),
    "Resize, shrinking": (own("Resize", "axis: 3 size: 2"), (0, 80 + 80), (80, 80 + N)),
    "DepthToSpace": (own("DepthToSpace", "block_size: 2"), (0, 2 * N), (0, 2 * N)),
    "SpaceToDepth": (own("SpaceToDepth", "block_size: 2", x=(1, 3, 4, 6)), (0, 144), (0, 144)),
    # y is 2×1×2×3 = 12 values, each from 4 × 9 terms.
    "Convolution, uneven pads": (
        own("Convolution", "num_output: 1 kernel_size: 3 stride: 2 pad_end: 1"),
        (2 * 12 * 36, N + 37 + 12),
        (4 * 12 * 36, 12 + N + 36 + N + 37),
    ),
    # y is 2×3×11×13 = 858 values, whose last row and column hold only the bias.
    "Deconvolution, output padding": (
        own("Deconvolution", "num_output: 3 kernel_size: 2 stride: 2 output_padding: 1"),
        (2 * N * 12, N + 51 + 858),
        (4 * N * 12, 858 + N + 48 + N + 51),
    ),
    # y is 2×4×3×4 = 96 values.
    "dilated pooling": (pooling("kernel_size: 2 dilation: 2"), (4 * 96, N + 96), (96, 2 * 96 + N)),
    "Silence": (one("Silence", tops=""), (0, 0), (0, N)),
    "Input": (X, (0, 0), None),
    "Constant": (CONSTANT, (0, 0), None),
}
