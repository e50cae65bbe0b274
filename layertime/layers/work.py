"""How layers and kernels state what a pass has to do. Reports repeat nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

FORWARD, WEIGHT_GRADIENT, DATA_GRADIENT = "forward", "weight gradient", "data gradient"
WHOLE = "all"  # the one stage of a kernel that times none of its own

# What is known about a kernel beyond its counts. `reports/pages/limits.py` has the sentences.
Trait = Literal[
    "several_passes",  # each operation sweeps the data again
    "one_thread",
    "outside_blas",  # it has multiply-adds, but no matrix product
    "indexing",  # it gathers or scatters through arrays of indices
    "sorting",
    "random",
    "sequential",  # a Python loop whose turns wait for each other
    "data_dependent",
    "regroups_gemms",  # it joins or cuts the declared products into other BLAS calls
    "gemms_by_plane",
    "uncounted",  # its FLOPs are not known, and count as 0
]


@dataclass(frozen=True)
class Wanted:
    """Which gradients a backward pass computes."""

    bottoms: tuple[bool, ...] = ()
    params: tuple[bool, ...] = ()

    @property
    def data(self) -> bool:
        return any(self.bottoms)

    # For layers whose parameters are weights and perhaps a bias.

    @property
    def weights(self) -> bool:
        return len(self.params) > 0 and self.params[0]

    @property
    def bias(self) -> bool:
        return len(self.params) > 1 and self.params[1]


@dataclass(frozen=True)
class Gemm:
    """(M × K) times (K × N), `count` times over."""

    purpose: str
    m: int
    n: int
    k: int
    count: int = 1

    @property
    def macs(self) -> int:
        return self.m * self.n * self.k * self.count


@dataclass(frozen=True)
class Work:
    flops: int = 0
    values: int = 0  # read or written, counting each array once in each direction
    gemms: tuple[Gemm, ...] = ()

    def __add__(self, other: Work) -> Work:
        return Work(self.flops + other.flops, self.values + other.values, self.gemms + other.gemms)

    def times(self, count: int) -> Work:
        gemms = tuple(replace(gemm, count=count * gemm.count) for gemm in self.gemms)
        return Work(count * self.flops, count * self.values, gemms)


def multiplying(gemms: Sequence[Gemm], values: int) -> Work:
    """The work of some matrix products. A multiply-add is two FLOPs."""
    return Work(2 * sum(gemm.macs for gemm in gemms), values, tuple(gemms))


@dataclass(frozen=True)
class Columns:
    """A convolution's im2col matrix for the whole batch, and how forward comes by it."""

    values: int
    forward_copy: Literal["im2col", "col2im", "none"]
