"""Array type aliases, and utilities that both trainers use."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Arrays = dict[str, Array]

CACHE_LINE = 64  # bytes


def is_finite(values: Array) -> bool:
    """Return whether all `values` are finite. On small arrays, `all` takes twice as long."""
    flags = np.isfinite(values)
    return bool(np.count_nonzero(flags) == flags.size)


def require_finite(values: Array, what: str) -> None:
    """Raise `FloatingPointError` if any of `values`, described by `what`, is NaN or infinite."""
    if not is_finite(values):
        raise FloatingPointError(f"NaN or infinity in {what}")


def hash_arrays(arrays: Arrays) -> str:
    """Return a short SHA-256 digest of the contents of `arrays`, in the order of their names."""
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()[:12]


def allocate_aligned(n: int) -> Array:
    """Allocate `n` float32 zeros, aligned to a cache line so that no vector load spans two."""
    padded = np.zeros(n + CACHE_LINE // 4, np.float32)
    bytes_to_next_line = -padded.ctypes.data % CACHE_LINE
    first = bytes_to_next_line // padded.itemsize
    return padded[first : first + n]


def add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return `arrays` with `prefix` added to each name."""
    return {prefix + name: array for name, array in arrays.items()}


def extract_prefixed(prefix: str, arrays: Arrays) -> Arrays:
    """Return the `arrays` whose names start with `prefix`, without that prefix."""
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
