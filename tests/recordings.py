"""Replays a net whose results another program recorded. See `data/README.md`."""

import numpy as np

import layertime
from tests.helpers import DATA

CAFFE = sorted((DATA / "oracle").glob("*.npz"))
OPENCV = sorted((DATA / "opencv").glob("*.npz"))


def _array(net, key):
    kind, name, *index = key.split("|")
    blob = net.params[name][int(index[0])] if index else net.blobs[name]
    return blob.diff if kind.endswith("diff") else blob.data


def _each(case, *kinds):
    return [(key, case[key]) for key in case.files if key.split("|")[0] in kinds]


def open_recording(path, folder, **options):
    case = np.load(path)
    (folder / "net.prototxt").write_text(str(case["prototxt"]))
    return case, layertime.Net(folder / "net.prototxt", str(case["phase"]), **options)


def replay(case, net, tolerance=1e-4):
    """Twice, so that stale buffers show."""
    device = net._bound.device

    def load(*kinds):
        for key, values in _each(case, *kinds):
            device.upload(_array(net, key), values)

    def compare(*kinds):
        assert _each(case, *kinds)
        for key, want in _each(case, *kinds):
            got = device.download(_array(net, key))
            assert got.shape == want.shape, key
            assert np.abs(got - want).max() <= tolerance * np.abs(want).max() + 1e-6, key

    for _ in range(2):
        load("input", "param")
        net.forward()
        compare("output")
        if "# forward only" not in str(case["prototxt"]):
            load("output_diff")
            net.backward()
            compare("input_diff", "param_diff", "param_after")


def engines_of(net):
    return [(kernel.layer, kernel.engine) for kernel in net._bound.kernels]


def expected_engine(layer, asked):
    """The CPU kernels that the manual allows for a layer: one, unless a stride leaves a choice."""
    kind = layer.spec.type
    if kind == "Dropout" and not layer.is_random and layer.spec.tops != layer.spec.bottoms:
        return {"none"}  # a view
    if "onvolution" not in kind:
        always_tuned = "InnerProduct Eltwise Concat Slice Split Dropout ReLU6".split()  # noqa: SIM905
        if kind in always_tuned or (kind == "LRN" and layer.across):
            return {"tuned"}
        return {"tuned", "plain", "none"}
    conv, window = layer.conv, layer.conv.window
    if len(layer.bottoms) > 1 or len(layer.bottoms[0]) != 2 + len(window.kernel):
        return {"plain"}
    if len(window.kernel) != 2:  # the 2-D layer inside it decides
        return {"im2col", asked}
    if kind == "Deconvolution":
        return {"im2col"}
    if conv.groups == conv.channels == conv.filters > 1:
        return {"depthwise"}
    if window.dilation != (1, 1) or window.kernel == (1, 1):
        return {"im2col"}
    return {asked} if window.stride == (1, 1) else {asked, "im2col"}
