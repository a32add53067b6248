"""Float32 matrix multiplication for compiled code, through direct calls to SciPy's BLAS.

Numba's `np.dot` can neither accumulate into its output nor multiply a range of rows, and its
argument checks cost as much as a small product.

Each `gemm_*` and `gemv_*` implementation computes  out ← a b + beta × out,  where a is m × k and b
is k × n. BLAS is column-major and NumPy is row-major, so `sgemm` computes  outᵀ = bᵀ aᵀ.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import scipy.linalg  # noqa: F401  # Load SciPy's BLAS now, so that thread limits apply to it.
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    get_cython_function_address,
    intrinsic,
    lower_builtin,
    overload,
    register_jitable,
    type_callable,
)
from numpy import float32, uint8, uintp
from threadpoolctl import threadpool_info

from mountaincar_ppo.numerics.arrays import Array

BLAS_ROUTINES = ("sgemm", "sgemv")
NO_TRANSPOSE, TRANSPOSE = uint8(ord("N")), uint8(ord("T"))
ALPHA = float32(1)  # BLAS's scale factor of the product
FLOAT32_BYTES = 4
STACK_BUFFER_SIZE = 8192  # float32 elements; fits in the L1 cache
MICROKERNEL_ROWS = 6  # rows that OpenBLAS multiplies in one pass
MAX_TRANSPOSED_OUTPUT_SIZE = 1200  # above this m × n, OpenBLAS packs a transposed `b`

_INLINE_OPTIONS: Any = {"_nrt": False, "forceinline": True}


class BlasThresholds(NamedTuple):
    """Problem sizes at which the fastest OpenBLAS routine changes on one CPU family."""

    small_matrix_max_ops: int  # up to this m × k × n, `sgemm` does not pack (copy) its operands
    gemv_max_rows: int  # up to this m, packing costs more than the arithmetic


AVX512_THRESHOLDS = BlasThresholds(small_matrix_max_ops=10**6, gemv_max_rows=0)
DEFAULT_THRESHOLDS = BlasThresholds(small_matrix_max_ops=0, gemv_max_rows=10)
_AVX512_ARCHITECTURES = {"SkylakeX", "Cooperlake", "SapphireRapids"}
_ARCHITECTURES = {library.get("architecture") for library in threadpool_info()}
_HAS_AVX512 = bool(_ARCHITECTURES & _AVX512_ARCHITECTURES)
BLAS_THRESHOLDS = AVX512_THRESHOLDS if _HAS_AVX512 else DEFAULT_THRESHOLDS


# Matrix views and buffers without reference counts


def view_as_matrix(buffer: Array, offset: int, n_rows: int, n_columns: int) -> Array:
    """Return a row-major view of the 1-D `buffer`, starting at element `offset`."""
    return buffer[offset : offset + n_rows * n_columns].reshape(n_rows, n_columns)


@type_callable(view_as_matrix)
def _infer_view_type(_context: Any) -> Any:
    return lambda buffer, offset, n_rows, n_columns: buffer.copy(ndim=2)


@lower_builtin(view_as_matrix, types.Array, *[types.Integer] * 3)  # type: ignore[no-untyped-call, untyped-decorator]
def _generate_view(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit LLVM IR for `view_as_matrix`. The view has no `meminfo`, hence no reference count."""
    buffer = context.make_array(signature.args[0])(context, builder, arguments[0])
    matrix = context.make_array(signature.return_type)(context, builder)
    offset, *shape = arguments[1:]
    strides = [builder.mul(shape[1], buffer.itemsize), buffer.itemsize]
    data = builder.gep(buffer.data, [offset])
    context.populate_array(
        matrix, data=data, shape=shape, strides=strides, itemsize=buffer.itemsize, meminfo=None
    )
    return matrix._getvalue()


def _allocate_stack_buffer(_typing_context: Any) -> Any:
    """Allocate `STACK_BUFFER_SIZE` cache-aligned floats, valid until the caller returns."""

    def generate_code(context: Any, builder: Any, signature: Any, _arguments: Any) -> Any:
        data = cgutils.alloca_once(builder, ir.FloatType(), STACK_BUFFER_SIZE)
        data.align = 64
        buffer = context.make_array(signature.return_type)(context, builder)
        size, itemsize = cgutils.intp_t(STACK_BUFFER_SIZE), cgutils.intp_t(FLOAT32_BYTES)
        context.populate_array(
            buffer, data=data, shape=[size], strides=[itemsize], itemsize=itemsize, meminfo=None
        )
        return buffer._getvalue()

    return types.float32[::1](), generate_code


allocate_stack_buffer: Any = intrinsic(_allocate_stack_buffer)


# Bindings to the Fortran interface


def _get_routine_address(routine: str) -> int:
    return int(get_cython_function_address("scipy.linalg.cython_blas", routine))


def require_32_bit_integers(scopy_address: int) -> None:
    """Check that BLAS takes the 32-bit integers that `call_blas` passes.

    The check copies n elements, where n is 1 as a 32-bit integer and negative as a 64-bit one.

    :param scopy_address: Address of the library's `scopy` routine.
    :raises OSError: If it takes 64-bit integers, as in some source builds of SciPy.
    """
    scopy = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)(scopy_address)
    n_elements = ctypes.c_int64(1 - 2**32)
    stride = ctypes.c_int64(1)
    source, target = ctypes.c_float(1), ctypes.c_float(0)
    arguments: list[Any] = [n_elements, source, stride, target, stride]
    scopy(*(ctypes.byref(argument) for argument in arguments))
    if target.value != source.value:
        raise OSError(
            "the in-house PPO requires a BLAS with 32-bit integers, but SciPy's BLAS uses 64-bit"
            " integers. Install SciPy from PyPI, or use --algo ppo"
        )


def _call_blas(_typing_context: Any, routine: Any, arguments: Any) -> Any:
    """Call the BLAS routine of this name, passing addresses by value and scalars by reference."""

    def generate_code(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        pointers = []
        argument_values = cgutils.unpack_tuple(builder, values[1])
        for value_type, value in zip(arguments, argument_values, strict=True):
            if value_type == types.uintp:
                pointers.append(builder.inttoptr(value, cgutils.voidptr_t))
            else:
                is_integer = value_type not in (types.uint8, types.float32)
                fortran_type = types.int32 if is_integer else value_type
                scalar = context.cast(builder, value, value_type, fortran_type)
                reference = cgutils.alloca_once_value(builder, scalar)
                pointers.append(builder.bitcast(reference, cgutils.voidptr_t))
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
        symbol = f"scipy_blas_{routine.literal_value}"
        builder.call(cgutils.get_or_insert_function(builder.module, signature, symbol), pointers)

    return types.void(routine, arguments), generate_code


call_blas: Any = intrinsic(prefer_literal=True)(_call_blas)

require_32_bit_integers(_get_routine_address("scopy"))
for _routine in BLAS_ROUTINES:
    binding.add_symbol(f"scipy_blas_{_routine}", _get_routine_address(_routine))


# Implementations of the product


class MatmulFunction(Protocol):
    def __call__(self, a: Array, b: Array, out: Array, accumulate: bool) -> None: ...


class Operand(NamedTuple):
    address: Any
    transpose: Any  # `NO_TRANSPOSE` if row-major, `TRANSPOSE` if column-major
    stride: int  # BLAS's leading dimension: the length of a contiguous row or column


class Product(NamedTuple):
    m: int
    k: int
    n: int
    beta: Any
    out_address: Any


def _jit_inline[Function: Callable[..., None]](function: Function) -> Function:
    return register_jitable(**_INLINE_OPTIONS)(function)


@_jit_inline
def gemm_single_column(a: Operand, b: Operand, product: Product) -> None:
    """Multiply a transposed `a` by one column. Without packing, `sgemm` is faster than `sgemv`."""
    m, k, _, beta, out = product
    layout = NO_TRANSPOSE, NO_TRANSPOSE, m, 1, k
    call_blas("sgemm", (*layout, ALPHA, a.address, m, b.address, k, beta, out, m))


@_jit_inline
def gemv_single_column(a: Operand, b: Operand, product: Product) -> None:
    """Multiply `a` by one column."""
    m, k, _, beta, out = product
    layout = (NO_TRANSPOSE, m, k) if a.transpose == TRANSPOSE else (TRANSPOSE, k, m)
    call_blas("sgemv", (*layout, ALPHA, a.address, a.stride, b.address, 1, beta, out, 1))


@_jit_inline
def gemv_per_row(a: Operand, b: Operand, product: Product) -> None:
    """Multiply each row of `a` by `b`. For few rows, this is faster than `sgemm` packing `b`."""
    m, k, n, beta, out = product
    layout = (TRANSPOSE, k, n) if b.transpose == TRANSPOSE else (NO_TRANSPOSE, n, k)
    row_stride, column_stride = (1, m) if a.transpose == TRANSPOSE else (k, 1)
    for row in range(m):
        a_row = a.address + uintp(row * row_stride * FLOAT32_BYTES)
        out_row = out + uintp(row * n * FLOAT32_BYTES)
        operands = b.address, b.stride, a_row, column_stride
        call_blas("sgemv", (*layout, ALPHA, *operands, beta, out_row, 1))


@_jit_inline
def gemm_row_blocks(a: Operand, b: Operand, product: Product, small_matrix_max_ops: int) -> None:
    """Multiply blocks of rows small enough to avoid packing, or all rows if no block size does."""
    m, k, n, beta, out = product
    block_rows = small_matrix_max_ops // (n * k * MICROKERNEL_ROWS) * MICROKERNEL_ROWS
    if block_rows == 0 or b.transpose == TRANSPOSE:
        block_rows = m
    row_stride = 1 if a.transpose == TRANSPOSE else k
    for row in range(0, m, block_rows):
        a_row = a.address + uintp(row * row_stride * FLOAT32_BYTES)
        out_row = out + uintp(row * n * FLOAT32_BYTES)
        layout = b.transpose, a.transpose, n, min(block_rows, m - row), k
        call_blas("sgemm", (*layout, ALPHA, b.address, b.stride, a_row, a.stride, beta, out_row, n))


def create_matmul(thresholds: BlasThresholds) -> MatmulFunction:
    """Create a matrix multiplication that selects the fastest implementation for each shape.

    :param thresholds: Selection thresholds. They affect only speed: every implementation is
        correct on every CPU.
    :return: Function that calls BLAS from compiled code, and NumPy from Python.
    """
    small_matrix_max_ops, gemv_max_rows = thresholds

    def matmul(a: Array, b: Array, out: Array, accumulate: bool) -> None:
        """Store a b in `out`, or add it if `accumulate`.

        All arrays are contiguous float32. `a` and `b` may be transposed views.
        """
        out[...] = a @ b + (out if accumulate else 0)

    @overload(matmul, jit_options=_INLINE_OPTIONS)
    def compile_matmul(a: Any, b: Any, out: Any, accumulate: Any) -> Any:
        # The arguments are Numba types here, so these values are compile-time constants.
        a_is_transposed = a.layout == "F"
        b_is_transposed = b.layout == "F"
        a_transpose = TRANSPOSE if a_is_transposed else NO_TRANSPOSE
        b_transpose = TRANSPOSE if b_is_transposed else NO_TRANSPOSE
        can_copy_b = b_is_transposed and small_matrix_max_ops > 0

        def dispatch_matmul(a: Any, b: Any, out: Any, accumulate: Any) -> None:
            m, k = a.shape
            n = b.shape[1]
            left = Operand(a.ctypes.data, a_transpose, m if a_is_transposed else k)
            right = Operand(b.ctypes.data, b_transpose, k if b_is_transposed else n)
            product = Product(m, k, n, float32(accumulate), out.ctypes.data)
            if n == 1 and a_is_transposed and m * k <= small_matrix_max_ops:
                gemm_single_column(left, right, product)
            elif n == 1 and (a_is_transposed or gemv_max_rows > 0):
                gemv_single_column(left, right, product)
            elif m <= gemv_max_rows:
                gemv_per_row(left, right, product)
            else:
                # Transposing a `b` that fits in the L1 cache is faster than OpenBLAS's packing.
                if can_copy_b and m * n > MAX_TRANSPOSED_OUTPUT_SIZE and k * n <= STACK_BUFFER_SIZE:
                    row_major_b = view_as_matrix(allocate_stack_buffer(), 0, k, n)
                    for i in range(k):
                        for j in range(n):
                            row_major_b[i, j] = b[i, j]
                    right = Operand(row_major_b.ctypes.data, NO_TRANSPOSE, n)
                gemm_row_blocks(left, right, product, small_matrix_max_ops)

        return dispatch_matmul

    return matmul


matmul = create_matmul(BLAS_THRESHOLDS)
