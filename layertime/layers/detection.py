"""Detectors' layers: SSD's default boxes and detections, and pooling over regions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from layertime.layers.axes import rearranged
from layertime.layers.base import Array, Arrays, Layer, Shape, Tensors, Values, count_values
from layertime.layers.pooling import Pool
from layertime.layers.window import Window
from layertime.layers.work import Wanted, Work
from layertime.support.units import ceil_div


class PriorBox(Layer):
    """Boxes of several shapes around every cell of a map, and their variances."""

    types = ("PriorBox",)
    block = "prior_box_param"
    bottoms_with_values = 0
    bottom_count = (2, 2)

    def setup(self) -> list[Shape]:
        config = self.config
        smalls, larges = config["min_size"], config["max_size"]
        if not smalls or min(smalls + larges + config["aspect_ratio"]) <= 0:
            raise self.error("min_size is needed, and sizes and ratios must be positive.")
        if len(larges) not in (0, len(smalls)):
            raise self.error("give one max_size for each min_size, or none.", "max_size")
        if len(config["variance"]) not in (0, 1, 4):
            raise self.error("give one variance, or four.", "variance")
        ratios = {1.0: 1.0}  # keyed by the rounded ratio, to drop repeats
        for ratio in config["aspect_ratio"]:
            if round(ratio, 6) not in ratios:
                for side in (ratio, 1 / ratio) if config["flip"] else (ratio,):
                    ratios[round(side, 6)] = side
        self.ratios = list(ratios.values())[1:]
        self.cells, picture = self.image()[2:], self.image(1)[2:]
        self.picture = [config[f"img_{a}"] or config["img_size"] for a in "hw"]
        self.picture = self.picture if all(self.picture) else list(picture)
        boxes = len(smalls) * len(ratios) + len(larges)
        return [(1, 2, math.prod(self.cells) * boxes * 4)]

    def passes_gradient(self, bottom: int) -> bool:
        return False

    def forward_work(self) -> Work:
        """Its bottoms lend only their shapes."""
        return Work(flops=count_values(self.tops), values=count_values(self.tops))

    def constants(self) -> dict[str, Array]:
        sizes, larges = [], self.config["max_size"]
        for index, side in enumerate(self.config["min_size"]):
            sizes.append((side, side))
            if larges:
                between = math.sqrt(side * larges[index])
                sizes.append((between, between))
            sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in self.ratios]
        half = np.array(sizes) / 2 / self.picture[::-1]
        variances = np.array(self.config["variance"] or [0.1])
        return {"corners": np.hstack([-half, half]), "variances": variances}

    def forward(self, t: Tensors) -> Arrays:
        xp, corners = t.xp, t.constants["corners"]
        boxes = xp.empty((2, *self.cells, *corners.shape), corners.dtype)
        boxes[0], boxes[1] = corners, t.constants["variances"]
        for axis, name in enumerate("hw"):
            length, cells = self.picture[axis], self.cells[axis]
            step = self.config[f"step_{name}"] or self.config["step"] or length / cells
            centres = (xp.arange(cells) + self.config["offset"]) * step / length
            boxes[0, ..., 1 - axis :: 2] += centres.reshape((-1,) + (1,) * (3 - axis))
        if self.config["clip"]:
            boxes[0] = xp.clip(boxes[0], 0, 1)
        return [boxes]


class DetectionOutput(Layer):
    """One row (image, class, score, x1, y1, x2, y2) for each box that survives suppression."""

    types = ("DetectionOutput",)
    traits = ("sorting", "sequential", "data_dependent")
    block = "detection_output_param"
    bottom_count = (3, 4)
    ragged_axis = 2
    flops_per_element = (1, 0)

    def setup(self) -> list[Shape]:
        self.require_axes(2)
        self.batch, self.classes = self.bottoms[0][0], self.positive("num_classes")
        self.priors = max(math.prod(self.bottoms[2]) // 8, 1)
        self.box_sets = 1 if self.config["share_location"] else self.classes
        self.require_count(2, self.priors * 8)
        self.require_count(0, self.batch * self.priors * self.box_sets * 4)
        self.require_count(1, self.batch * self.priors * self.classes)
        if self.config["code_type"] == "CENTER_SIZE":
            self.functions = ("exp",)
        self.suppression = self.config["nms_param"]
        top_k, keep = self.suppression["top_k"], self.config["keep_top_k"]
        self.candidates = min(top_k, self.priors) if top_k > 0 else self.priors
        most = self.classes * self.candidates
        self.keep = min(keep, most) if keep > 0 else most
        return [(1, 1, self.batch * self.keep, 7)]

    def passes_gradient(self, bottom: int) -> bool:
        return False

    def accepts(self, bottom: int) -> Values | None:
        return Values(0, 1) if bottom == 1 else None

    def values_read(self) -> int:
        return count_values(self.bottoms[:3])  # a fourth is a picture to draw on

    def elements(self) -> int:
        return max(math.prod(shape) for shape in self.bottoms[:3] + self.tops)

    def _decode(self, t: Tensors) -> Array:
        """Offsets from the priors as corners: batch × box sets × priors × 4."""
        xp, (priors, variances) = t.xp, t.bottoms[2].reshape(2, self.priors, 4)
        offsets = t.x.reshape(self.batch, self.priors, self.box_sets, 4)
        offsets = rearranged(offsets, "image prior set corner -> image set prior corner")
        if not self.config["variance_encoded_in_target"]:
            offsets = offsets * variances
        size = priors[:, 2:] - priors[:, :2]
        if self.config["code_type"] == "CORNER":
            return priors + offsets
        if self.config["code_type"] == "CORNER_SIZE":
            return priors + offsets * xp.tile(size, (1, 2))
        centre = priors[:, :2] + size * (0.5 + offsets[..., :2])
        half = xp.exp(offsets[..., 2:]) * size / 2
        return xp.concatenate([centre - half, centre + half], -1)

    def _survivors(self, xp: Any, boxes: Array, alive: Array) -> Array:
        """Greedy non-maximum suppression, for all images and classes at once."""
        areas = _area(xp, boxes[..., :2], boxes[..., 2:])
        overlap = xp.zeros_like(areas)  # each box's largest with a better box that was kept
        limit = xp.full(areas.shape[:2], self.suppression["nms_threshold"], areas.dtype)
        for rank in range(int(alive.sum(2).max())):
            alive[..., rank] &= overlap[..., rank] <= limit
            kept, box = alive[..., rank], boxes[..., rank, None, :]
            starts = xp.maximum(box[..., :2], boxes[..., :2])
            shared = _area(xp, starts, xp.minimum(box[..., 2:], boxes[..., 2:]))
            union = xp.maximum(areas[..., rank, None] + areas - shared, 1e-30)
            overlap = xp.maximum(overlap, shared / union * kept[..., None])
            limit = xp.where(kept & (limit > 0.5), limit * self.suppression["eta"], limit)
        return alive

    def forward(self, t: Tensors) -> Arrays:
        xp = t.xp
        scores = t.bottoms[1].reshape(self.batch, self.priors, self.classes)
        scores = rearranged(scores, "image prior class -> image class prior")
        best = xp.argsort(-scores, 2, kind="stable")[..., : self.candidates]
        image, label = xp.arange(self.batch)[:, None, None], xp.arange(self.classes)[:, None]
        scores = scores[image, label, best]
        boxes = self._decode(t)[image, label % self.box_sets, best]
        alive = scores > self.config["confidence_threshold"]
        alive = self._survivors(xp, boxes, alive & (label != self.config["background_label_id"]))
        losses = xp.where(alive, -scores, math.inf).reshape(self.batch, -1)
        places = xp.argsort(xp.argsort(losses, 1, kind="stable"), 1).reshape(alive.shape)
        found = xp.nonzero(alive & (places < self.keep))
        if not len(found[0]):  # SSD then gives one row of -1 for each image
            rows = xp.full((self.batch, 7), -1, scores.dtype)
            rows[:, 0] = xp.arange(self.batch)
            return [rows[None, None]]
        columns = [found[0], found[1], scores[found], *boxes[found].T]
        return [xp.stack([column.astype(scores.dtype) for column in columns], 1)[None, None]]

    def temporary_elements(self) -> int:
        return super().temporary_elements() + 30 * self.batch * self.classes * self.candidates


def _area(xp: Any, starts: Array, stops: Array) -> Array:
    sides = xp.maximum(stops - starts, 0)
    return sides[..., 0] * sides[..., 1]


class SpatialPyramid(Layer):
    """Pools into 1, 2×2, 4×4, ... bins, and joins the results."""

    types = ("SPP",)
    block = "spp_param"
    reads_bottoms = True

    def setup(self) -> list[Shape]:
        batch, channels, *size = self.image()
        self.pools = []
        for level in range(self.positive("pyramid_height")):
            kernel = tuple(ceil_div(length, 2**level) for length in size)
            pad = tuple((k * 2**level - n + 1) // 2 for k, n in zip(kernel, size, strict=True))
            if pad[0] >= kernel[0] or pad[1] >= kernel[1]:
                cause = f"{self.describe(0)} is too small for this many levels."
                raise self.error(cause, "pyramid_height", remedy=f"Use {level}.")
            window = Window(kernel, kernel, pad, (1, 1), round_up=True)
            training = self.spec.phase == "TRAIN"
            self.pools.append(Pool(self.config["pool"], window, tuple(size), training))
        self.is_random = self.config["pool"] == "STOCHASTIC" and self.spec.phase == "TRAIN"
        self.traits = ("random",) if self.is_random else ()
        self.flops_per_element = (len(self.pools), len(self.pools))
        bins = sum(math.prod(pool.output_size) for pool in self.pools)
        return [(batch, channels * bins) if bins > 1 else (batch, channels, 1, 1)]

    def values_read_backward(self, wanted: Wanted) -> int:
        maps = math.prod(self.bottoms[0][:2])
        return sum(pool.values_read_backward(maps) for pool in self.pools)

    def forward(self, t: Tensors) -> Arrays:
        levels = [pool.forward(t.xp, t.x, t.uniform) for pool in self.pools]
        t.saved["taps"] = [taps for _, taps in levels]
        return [t.xp.concatenate([y.reshape(len(y), -1) for y, _ in levels], 1)]

    def backward(self, t: Tensors) -> Arrays:
        batch, channels = self.bottoms[0][:2]
        dx, start = 0, 0
        for pool, taps in zip(self.pools, t.saved["taps"], strict=True):
            stop = start + channels * math.prod(pool.output_size)
            dy = t.dy[:, start:stop].reshape(batch, channels, *pool.output_size)
            dx, start = dx + pool.backward(t.xp, t.x, dy, taps), stop
        return [dx]


class RegionPooling(Layer):
    """Fast R-CNN's max pooling of each region (image, x1, y1, x2, y2) into a fixed grid.

    Bins differ in size, yet one array operation must serve them all. So we tabulate the
    maximum of every 2^i × 2^j rectangle; any bin is then covered by four such rectangles.
    """

    types = ("ROIPooling",)
    traits = ("indexing",)
    block = "roi_pooling_param"
    bottom_count = (2, 2)
    flops_per_element = (1, 1)

    def setup(self) -> list[Shape]:
        self.require_axes(2, bottom=1)
        self.require_count(1, self.bottoms[1][0] * 5)
        if not 0 < self.config["spatial_scale"] < math.inf:
            raise self.error("spatial_scale must be positive, such as 0.0625.", "spatial_scale")
        grid = self.positive("pooled_h"), self.positive("pooled_w")
        top = (self.bottoms[1][0], self.image()[1], *grid)
        self.saved_elements = 2 * math.prod(top)
        return [top]

    def passes_gradient(self, bottom: int) -> bool:
        return bottom == 0

    def accepts(self, bottom: int) -> Values | None:
        batch, _, height, width = self.bottoms[0]
        x, y = (length / self.config["spatial_scale"] / 2 for length in (width, height))
        boxes = Values((0, 0, 0, x, y), (batch, x, y, 2 * x, 2 * y), whole=True)
        return boxes if bottom == 1 else None

    def constants(self) -> dict[str, Array]:
        lengths = np.arange(max(self.bottoms[0][2:]) + 1)
        return {"log2": np.log2(lengths.clip(1)).astype(np.int64)}

    def _bins(self, t: Tensors, axis: int) -> tuple[Array, Array, Array, Array]:
        """Per region and bin: the table level, its two rectangles' starts, and if it is empty."""
        xp, count, length = t.xp, self.tops[0][axis], self.bottoms[0][axis]
        ends = t.bottoms[1].reshape(-1, 5)[:, 4 - axis :: 2] * self.config["spatial_scale"]
        first, last = xp.trunc(ends + xp.copysign(0.5, ends)).astype(xp.int64).T[:, :, None]
        edges = xp.arange(count + 1) * xp.maximum(last - first + 1, 1)
        start = xp.clip(first + edges[:, :-1] // count, 0, length)
        stop = xp.clip(first + ceil_div(edges[:, 1:], count), 0, length)
        level = t.constants["log2"][stop - start]
        return level, start % length, (stop - 2**level) % length, stop <= start

    def forward(self, t: Tensors) -> Arrays:
        xp, x = t.xp, rearranged(t.x, "n c h w -> n h w c")
        pixels = xp.arange(x.shape[1] * x.shape[2], dtype=xp.int32).reshape(*x.shape[1:3], 1)
        values, places = x, xp.broadcast_to(pixels, x.shape)
        for axis in (-2, -3):
            levels = [(values, places)]
            while 2 ** len(levels) <= x.shape[axis]:
                v, p = levels[-1]
                shift = -(2 ** (len(levels) - 1))
                levels.append(_larger(xp, v, p, xp.roll(v, shift, axis), xp.roll(p, shift, axis)))
            values, places = (xp.stack(table) for table in zip(*levels, strict=True))
        row_level, *rows, no_rows = (part[:, :, None] for part in self._bins(t, 2))
        column_level, *columns, no_columns = (part[:, None] for part in self._bins(t, 3))
        image = xp.clip(t.bottoms[1].reshape(-1, 5)[:, :1, None].astype(xp.int64), 0, len(x) - 1)
        corners = [(row_level, column_level, image, r, c) for r in rows for c in columns]
        y, place = values[corners[0]], places[corners[0]]
        for corner in corners[1:]:
            y, place = _larger(xp, y, place, values[corner], places[corner])
        filled = ~(no_rows | no_columns)[..., None]
        t.saved.update(image=image[..., None], place=place, filled=filled)
        return [rearranged(y * filled, "region h w c -> region c h w")]

    def backward(self, t: Tensors) -> Arrays:
        xp, (batch, channels, height, width) = t.xp, self.bottoms[0]
        dx = xp.zeros((batch, channels, height * width), t.dy.dtype)
        winners = (t.saved["image"], xp.arange(channels), t.saved["place"])
        xp.add.at(dx, winners, rearranged(t.dy, "region c h w -> region h w c") * t.saved["filled"])
        return [dx]

    def temporary_elements(self) -> int:
        levels = math.prod(length.bit_length() for length in self.bottoms[0][2:])
        return 4 * levels * math.prod(self.bottoms[0]) + 8 * math.prod(self.tops[0])


def _larger(xp: Any, a: Array, a_place: Array, b: Array, b_place: Array) -> tuple[Array, Array]:
    """The larger value and its place; of equal values, the earlier."""
    second = (b > a) | ((b == a) & (b_place < a_place))
    return xp.where(second, b, a), xp.where(second, b_place, a_place)
