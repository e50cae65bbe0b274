import numpy as np
import pytest

from layertime.backends.cpu import gemm


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "one_product"),
    [
        ((2048, 144), (144, 16), (256, 144, 16)),
        ((2, 3025, 48), (2, 48, 96), (121, 48, 96)),
        ((14, 13), (13, 26624), (14, 13, 3328)),
        ((7, 42, 26), (7, 26, 2048), (42, 26, 512)),
        ((2039, 144), (144, 16), (2039, 144, 16)),  # a prime
        ((1024, 512), (512, 512), (1024, 512, 512)),  # not thin
    ],
)
def test_a_thin_product_is_a_stack_of_small_ones(monkeypatch, a_shape, b_shape, one_product):
    monkeypatch.setattr(gemm, "small_macs", lambda: 100**3)
    random = np.random.default_rng(0)
    a, b = (random.integers(-9, 9, shape).astype(np.float32) for shape in (a_shape, b_shape))
    out = np.full_like(a @ b, np.nan)
    left, right, _ = gemm.tiled(a, b, out)
    assert (*left.shape[-2:], right.shape[-1]) == one_product
    gemm.product(a, b, out)
    assert np.array_equal(out, a @ b)


@pytest.mark.parametrize(("blas", "macs"), [({"architecture": "SkylakeX"}, 10**6), ({}, 0)])
def test_only_a_blas_with_small_kernels_gets_small_products(monkeypatch, blas, macs):
    monkeypatch.setattr(gemm, "numpys_blas", lambda: blas)
    assert gemm.small_macs.__wrapped__() == macs
