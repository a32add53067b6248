"""Compares the compiled matrix multiplication with NumPy's in float64."""

import ctypes
from itertools import product

import numba
import numpy as np
import pytest

from mountaincar_ppo.numerics.blas import (
    AVX512_THRESHOLDS,
    DEFAULT_THRESHOLDS,
    create_matmul,
    require_32_bit_integers,
)
from tests.helpers import SEED

# (m, k, n) for the product of an m × k and a k × n matrix.
SHAPES = [(7, 3, 1), (1, 9, 5), (5, 1, 4), (1, 1, 1)]  # dimensions of size 1
SHAPES += [(257, 256, 64), (8, 600, 300), (1100, 999, 1)]  # uneven row blocks, or none that fits
SHAPES += [(129, 64, 128), (129, 64, 129)]  # at and above `STACK_BUFFER_SIZE`
SHAPES += [(10, 33, 7), (11, 33, 7)]  # at and above `gemv_max_rows`


@pytest.mark.parametrize("thresholds", [AVX512_THRESHOLDS, DEFAULT_THRESHOLDS])
def test_matmul_matches_numpy(thresholds):
    matmul = create_matmul(thresholds)

    @numba.njit
    def multiply_all_layouts(a, b, a_transposed, b_transposed, out, accumulate):
        matmul(a, b, out[0], accumulate)
        matmul(a_transposed.T, b, out[1], accumulate)
        matmul(a, b_transposed.T, out[2], accumulate)

    rng = np.random.default_rng(SEED)
    shapes = [*SHAPES, *rng.integers(1, 200, (20, 3))]
    for (m, k, n), accumulate in product(shapes, [False, True]):
        a = rng.standard_normal((m, k), np.float32)
        b = rng.standard_normal((k, n), np.float32)
        out = rng.standard_normal((4, m, n), np.float32)  # out[3] detects out-of-bounds writes
        expected = out.astype(float)
        expected[:3] = accumulate * expected[:3] + a.astype(float) @ b
        multiply_all_layouts(a, b, a.T.copy(), b.T.copy(), out, accumulate)
        np.testing.assert_allclose(out, expected, atol=1e-6 * k)


def test_blas_with_64_bit_integers_is_rejected():
    def create_scopy(integer_type):
        integer_pointer = ctypes.POINTER(integer_type)
        float_pointer = ctypes.POINTER(ctypes.c_float)

        @ctypes.CFUNCTYPE(None, *[integer_pointer, float_pointer] * 2, integer_pointer)
        def copy_floats(n_elements, source, _source_stride, target, _target_stride):
            for i in range(n_elements[0]):
                target[i] = source[i]

        return copy_floats

    scopy_32, scopy_64 = create_scopy(ctypes.c_int32), create_scopy(ctypes.c_int64)
    require_32_bit_integers(ctypes.cast(scopy_32, ctypes.c_void_p).value)
    with pytest.raises(OSError, match="32-bit integers"):
        require_32_bit_integers(ctypes.cast(scopy_64, ctypes.c_void_p).value)
