"""Numba decorators that apply the same compiler options to every inner loop.

Numba's runtime is disabled, so compiled code can neither allocate an array nor return one to
Python. This removes reference counting, whose atomic operations would take a third of the run time
of a small network.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba

from mountaincar_ppo.numerics.blas import BLAS_THRESHOLDS

_SOURCE_PATHS = sorted(Path(__file__).parents[1].rglob("*.py"))
_SOURCE_CHECKSUM = zlib.crc32(
    b"".join(path.read_bytes() for path in _SOURCE_PATHS) + repr(BLAS_THRESHOLDS).encode()
)
_JIT_OPTIONS: dict[str, Any] = {
    # Sums may be reordered so that they vectorize. NaN and infinity still propagate.
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
}
_INTERNAL_JIT_OPTIONS: dict[str, Any] = _JIT_OPTIONS | {"no_cpython_wrapper": True}


def jit_internal[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only other compiled functions call.

    Omitting the CPython wrapper shortens compilation.

    :param function: Function in Numba's nopython subset.
    :return: Numba dispatcher, which must not be called from Python.
    """
    return cast(Function, numba.njit(function, **_INTERNAL_JIT_OPTIONS))


def jit_cached[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function on its first call from Python, and cache the machine code on disk.

    :param function: Function in Numba's nopython subset, or the result of `jit_internal`.
    :return: Numba dispatcher, or the Python function if `NUMBA_DISABLE_JIT=1`.
    """
    function = get_python_function(function)
    # Numba caches callees and constants with the caller, and does not detect edits to their files.
    # The checksum in the name invalidates the cache when any source file of the package changes.
    function.__qualname__ = f"{function.__name__}_{_SOURCE_CHECKSUM:08x}"
    dispatcher = numba.njit(function, **_JIT_OPTIONS)
    # RuntimeError: no cache directory is writable. AttributeError: the JIT is disabled.
    with suppress(RuntimeError, AttributeError):
        dispatcher.enable_caching()
    return cast(Function, dispatcher)


def get_python_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Return the Python function that a Numba dispatcher wraps, or `function` if it is not one."""
    return cast(Function, getattr(function, "py_func", function))
