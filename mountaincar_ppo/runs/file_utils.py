"""Atomic writes, directory locks, safe file names and read errors."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import filelock

from mountaincar_ppo.errors import InputError

PARTIAL, LOCK = ".partial", ".lock"


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file, and rename that to `path`.

    The temporary name is fixed, so a directory supports one writer at a time.
    """
    temporary_path = path.with_name(PARTIAL)
    temporary_path.unlink(missing_ok=True)
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception in the context to an `InputError` that names `path`."""
    try:
        yield
    except InputError as error:
        if str(path) in str(error):
            raise
        raise InputError(f"{path}: {error}") from None
    except FileNotFoundError:
        raise InputError(f"{path} is missing") from None
    except Exception as error:
        raise InputError(f"{path} is corrupt ({type(error).__name__}: {error!s:.200})") from error


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. It is released even if the process is killed."""
    path = directory / LOCK
    try:
        lock = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"{directory} is being written by another process. If none is running, this file"
            f" system has no locks, and a stale lock file remains: delete {path}"
        ) from None
    except (OSError, NotImplementedError) as error:
        raise InputError(
            f"cannot lock {path} ({error}). Set --log-folder to a writable directory on a file"
            " system with locks, such as a local disk"
        ) from None
    with lock:
        yield


def to_safe_filename(text: str) -> str:
    """Convert `text` to a single path component without special characters.

    >>> to_safe_filename("../my_envs:Car-v0")
    '_._my_envs_Car-v0'
    """
    return re.sub(r"^[.-]|[^\w.+=-]|\.$", "_", text)[:60]


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, `path_2`, `path_3`, and so on."""
    yield path
    for number in count(2):
        yield path.with_stem(f"{path.stem}_{number}")


def create_numbered_file(path: Path, content: bytes) -> Path:
    """Write `content` to the first unused path of `iter_numbered_paths`, and return that path."""
    candidates = iter_numbered_paths(path)
    while True:
        candidate = next(candidates)
        with suppress(FileExistsError), candidate.open("xb") as file:
            file.write(content)
            return candidate


def escape_csv_formula(cell: object) -> object:
    """Prefix text that a spreadsheet would evaluate as a formula with an apostrophe."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell
