"""Makes a net wider or narrower."""

from __future__ import annotations

import math

from layertime.spec.netspec import LayerSpec, Message

WEIGHTED_BLOCKS = (
    "convolution_param",
    "convolution3d_param",
    "inner_product_param",
    "recurrent_param",
    "embed_param",
)


def scale_width(specs: list[LayerSpec], factor: float) -> list[LayerSpec]:
    """Scale `num_output` wherever another weighted layer follows; the net's outputs stay."""
    groups = [spec.fields["convolution_param"] for spec in specs]
    # Any layer may feed one that works in groups, so sizes stay multiples of the group counts.
    groups += [spec.fields["group_norm_param"] for spec in specs]
    unit = math.lcm(*(config["group"] or 1 for config in groups if not _is_depthwise(config)))
    feeds_weights: set[str] = set()
    scaled = []
    for spec in reversed(specs):
        block = next((name for name in WEIGHTED_BLOCKS if "num_output" in spec.fields[name]), None)
        hidden = not feeds_weights.isdisjoint(spec.tops)
        if hidden or (block and not _is_depthwise(spec.fields[block])):
            feeds_weights.update(spec.bottoms)
        scaled.append(_scaled(spec, block, factor, unit) if block and hidden else spec)
    return scaled[::-1]


def _is_depthwise(config: Message) -> bool:
    return (
        "group" in config
        and "num_output" in config
        and config["group"] == config["num_output"] != 1
    )


def _scaled(spec: LayerSpec, block: str, factor: float, unit: int) -> LayerSpec:
    config = spec.fields[block]
    step = math.gcd(unit, config["num_output"])
    count = [max(round(config["num_output"] * factor / step), 1) * step]
    changes = {"num_output": count} | ({"group": count} if _is_depthwise(config) else {})
    return spec.with_settings(block, changes)
