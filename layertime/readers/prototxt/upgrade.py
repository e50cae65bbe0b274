"""Rewrites the layers of Caffe's two older formats, V0 and V1, in today's form."""

from __future__ import annotations

from itertools import zip_longest

from layertime.errors import InputError
from layertime.readers.prototxt.checker import block, scalar
from layertime.readers.prototxt.parser import Field, Token

# V1 wrote a type as an enum; a file may give its number, which is the position here.
_V1_TYPES = """NONE ACCURACY BNLL CONCAT CONVOLUTION DATA DROPOUT EUCLIDEAN_LOSS FLATTEN HDF5_DATA
    HDF5_OUTPUT IM2COL IMAGE_DATA INFOGAIN_LOSS INNER_PRODUCT LRN MULTINOMIAL_LOGISTIC_LOSS POOLING
    RELU SIGMOID SOFTMAX SOFTMAX_LOSS SPLIT TANH WINDOW_DATA ELTWISE POWER
    SIGMOID_CROSS_ENTROPY_LOSS HINGE_LOSS MEMORY_DATA ARGMAX THRESHOLD DUMMY_DATA SLICE MVN ABSVAL
    SILENCE CONTRASTIVE_LOSS EXP DECONVOLUTION"""
_V1_BY_NUMBER = dict(enumerate(_V1_TYPES.split()))
_V1_PARAM_LISTS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}

# V0 kept all settings in one flat block: each type's V1 name, and the block they move to.
_V0_TYPES = {
    "conv": ("CONVOLUTION", "convolution_param"),
    "pool": ("POOLING", "pooling_param"),
    "innerproduct": ("INNER_PRODUCT", "inner_product_param"),
    "images": ("IMAGE_DATA", "image_data_param"),
}
_V0_RENAMED = {
    "biasterm": "bias_term",
    "kernelsize": "kernel_size",
    "batchsize": "batch_size",
    "cropsize": "crop_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}
_V0_LAYER_FIELDS = ("name", "blobs", "blobs_lr", "weight_decay", "hdf5_output_param")


def upgrade(net: list[Field]) -> list[Field]:
    """The same net with every `layers` block turned into a `layer` block."""
    upgraded = []
    paddings: dict[str, list[Field]] = {}
    for item in net:
        if item.name in ("layer", "layers"):
            fields = block(item)
            if item.name == "layers" and _named(fields, "layer"):
                fields = _from_v0(fields, paddings)
                if not fields:
                    continue
            item = Field("layer", _from_v1(fields), item.place)
        upgraded.append(item)
    return upgraded


def _named(fields: list[Field], name: str) -> list[Field]:
    return [item for item in fields if item.name == name]


def _from_v1(fields: list[Field]) -> list[Field]:
    """Quote the type, and gather the parallel lists about parameters into `param` blocks."""
    kept: list[Field] = []
    lists: dict[str, list[Field]] = {}
    for item in fields:
        if isinstance(item.value, Token) and item.name in _V1_PARAM_LISTS:
            lists.setdefault(item.name, []).append(item._replace(name=_V1_PARAM_LISTS[item.name]))
        elif isinstance(item.value, Token) and item.name == "type":
            name = item.value.text
            if item.value.kind == "number":
                name = _V1_BY_NUMBER.get(scalar(item, "uint"), name)
            kept.append(item._replace(value=Token("string", name, item.value.place)))
        else:
            kept.append(item)
    for column in zip_longest(*lists.values()):
        entries = [entry for entry in column if entry is not None]
        kept.append(Field("param", entries, entries[0].place))
    return kept


def _from_v0(fields: list[Field], paddings: dict[str, list[Field]]) -> list[Field]:
    """V1's fields for a V0 layer, or none for a `padding` layer, which its reader absorbs."""
    nested = _named(fields, "layer")[0]
    inner = block(nested)
    if not (types := _named(inner, "type")):
        raise InputError(
            "this layer has no type.", nested.place, remedy='Add one, such as `type: "conv"`.'
        )
    old_type = scalar(types[0], "string")
    if old_type == "padding":
        for top in _named(fields, "top"):
            paddings[scalar(top, "string")] = _named(fields, "bottom") + _named(inner, "pad")
        return []
    outer, settings = [], []
    for item in fields:
        if item.name == "bottom" and (padding := paddings.get(scalar(item, "string"))):
            outer += _named(padding, "bottom")
            inner = [entry for entry in inner if entry.name != "pad"] + _named(padding, "pad")
        elif item is not nested:
            outer.append(item)
    for item in inner:
        if item.name in _V0_LAYER_FIELDS:
            outer.append(item)
        elif item.name != "type":
            name = _V0_RENAMED.get(item.name, item.name.removeprefix("det_"))
            settings.append(item._replace(name=name))
    new_type, home = _V0_TYPES.get(old_type, (old_type.upper(), f"{old_type}_param"))
    outer.append(types[0]._replace(value=Token("word", new_type, types[0].place)))
    return [*outer, Field(home, settings, nested.place)] if settings else outer
