"""Explanations that nothing had to run for."""

from layertime.results.explanation import ConvGeometry, Explanation
from tests.helpers import result_of

HOSTILE = ["</script>", "<b>x</b>", "$x^2$", "a\x1b[31mb", '"{row}"']


def sketch(channels, size, filters, kernel, stride=1, pad=0, dilation=1, groups=1):
    """An explanation with made-up times, of a convolution that need not be run."""
    each = {"kernel": kernel, "stride": stride, "dilation": dilation, "pad": pad, "pad_end": pad}
    geometry = ConvGeometry(
        images=10,
        channels=channels,
        filters=filters,
        groups=groups,
        size=list(size),
        **{name: [value] * len(size) for name, value in each.items()},
    )
    run = result_of({"y": [4.0]}, backward=1.5)
    run.layers[0].forward.stage_samples_ms = {"im2col": [1.0], "gemm": [3.0]}
    run.layers[0].backward.stage_samples_ms = {"output_transform": [3.5], "col2im": [2.5]}
    return Explanation(inputs=[], outputs=[], params=[], convolution=geometry, runs=[run])
