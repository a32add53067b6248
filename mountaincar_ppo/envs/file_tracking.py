"""Recording the source and data files that the user's code reads, with Python's audit hooks."""

import hashlib
import importlib.util
import os
import shutil
import site
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
SYSTEM_DIRECTORIES = ("/dev", "/etc", "/proc", "/sys")
NUMBA_CACHE_SUFFIXES = (".nbi", ".nbc")
AUDIT_EVENTS = {"open", "import", "sqlite3.connect", "os.rename", "os.listdir", "os.scandir"}
# The versions of these are in config.yml, and an upgrade does not make another task.
UNTRACKED_PACKAGES = {"gymnasium", "stable_baselines3", "sb3_contrib"}

_active_trackers: list[FileTracker] = []


class _InputFile(NamedTuple):
    is_env_file: bool
    signature: tuple[int, int]  # its modification time and size at the last read
    checksum: str


class FileTracker:
    """A context manager that records the files which the current process reads.

    A file that the process modifies is an output, and is left out. So are installed libraries,
    except for those that `add_package` names. Files that native code opens need `add_file`.

    :param run_directory: Its files are left out too.
    """

    def __init__(self, run_directory: Path) -> None:
        self.is_env_code = True  # False while wrappers and callbacks are imported or created
        self.backup_directory: Path | None = None  # for outputs that are about to be truncated
        self._start_time = time.time_ns()
        self._ignored_directories = [run_directory.resolve(), PACKAGE_DIRECTORY]
        self._ignored_directories += map(Path, SYSTEM_DIRECTORIES)
        self._packages: set[str] = set()
        self._inputs: dict[Path, _InputFile] = {}
        self._writable_paths: set[Path] = set()
        self._listed_directories: set[Path] = set()
        self._is_paused = False

    def __enter__(self) -> FileTracker:
        _install_audit_hook()
        _active_trackers.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active_trackers.remove(self)

    def add_package(self, import_name: str) -> None:
        """Track the top-level package of `import_name`, even if it is an installed one."""
        self._packages |= {import_name.replace(":", ".").partition(".")[0]} - UNTRACKED_PACKAGES

    def add_file(self, path: str | os.PathLike[str]) -> None:
        """Record a read of `path`, if that is a file."""
        self.handle_event("open", (os.fspath(path), "r", os.O_RDONLY))

    def get_checksums(self, is_env_file: bool) -> dict[str, str]:
        """Return the checksums of the environment's files, or of all others, by portable name."""
        checksums = {}
        with self._pause_tracking():
            for path, file in list(self._inputs.items()):
                is_output = (
                    path in self._writable_paths and _get_stat_signature(path) != file.signature
                )
                if file.is_env_file == is_env_file and not is_output:
                    checksums[_get_portable_name(path)] = file.checksum
                    if path.parent in self._listed_directories:  # A new file would be read too.
                        pattern = path.with_name(f"*{path.suffix}")
                        checksums[_get_portable_name(pattern)] = compute_checksum(pattern)
        return dict(sorted(checksums.items()))

    def handle_event(self, event: str, args: tuple[Any, ...]) -> None:
        """Record one audit event."""
        name = args[1] if event in ("import", "os.rename") else args[0]
        if self._is_paused or not isinstance(name, str | bytes | os.PathLike):
            return
        with self._pause_tracking(), suppress(OSError, ValueError):
            path = Path(os.fsdecode(name))
            if path.parent.name == "__pycache__":
                path = Path(importlib.util.source_from_cache(path))
            path = path.resolve()
            if event in ("os.listdir", "os.scandir"):
                self._listed_directories.add(path)
            elif self._is_tracked(path):
                flags = {"import": os.O_RDONLY, "os.rename": os.O_WRONLY}.get(event, os.O_RDWR)
                self._record_access(path, args[2] if event == "open" else flags)

    def _is_tracked(self, path: Path) -> bool:
        if path.suffix in NUMBA_CACHE_SUFFIXES:
            return False
        for directory in _get_library_directories():
            if path.is_relative_to(directory):
                return Path(path.relative_to(directory).parts[0]).stem in self._packages
        return not any(map(path.is_relative_to, self._ignored_directories))

    def _record_access(self, path: Path, flags: int) -> None:
        if flags & os.O_TRUNC and self.backup_directory and path in self._writable_paths:
            self.backup_directory.mkdir(exist_ok=True)
            if not (backup := self.backup_directory / path.name).exists():
                shutil.copyfile(path, backup)
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._writable_paths.add(path)
        if flags & os.O_WRONLY or not path.is_file():
            return
        signature = _get_stat_signature(path)
        previous = self._inputs.get(path)
        if not previous:
            # A file that has changed since the run began is another program's output.
            if path.suffix == ".py" or not self._start_time <= signature[0] <= time.time_ns():
                self._inputs[path] = _InputFile(self.is_env_code, signature, compute_checksum(path))
        elif (
            signature != previous.signature
            and path not in self._writable_paths
            and path.suffix != ".py"
        ):
            checksum = compute_checksum(path)
            if checksum != previous.checksum:  # It was edited, and the run has read both versions.
                checksum = f"{previous.checksum[:16]}+{checksum}"
            self._inputs[path] = previous._replace(signature=signature, checksum=checksum)

    @contextmanager
    def _pause_tracking(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False


def compute_checksum(path: Path) -> str:
    """Return the checksum of a file or, for a pattern such as `*.csv`, of the matching names."""
    if path.name.startswith("*"):
        return hash_values(sorted(match.name for match in path.parent.glob(path.name)))
    return _hash_file(path, _get_stat_signature(path))


def compute_current_checksum(portable_name: str) -> str | None:
    """Return the current checksum for a key of `FileTracker.get_checksums`, or None if deleted."""
    for directory in _get_import_directories():
        path = directory / portable_name
        if path.is_file() or (path.name.startswith("*") and any(path.parent.glob(path.name))):
            return compute_checksum(path)
    return None


def hash_values(values: Iterable[object]) -> str:
    """Return a checksum of the representations of `values`."""
    return hashlib.sha256(repr(list(values)).encode()).hexdigest()[:16]


@lru_cache(maxsize=10_000)
def _hash_file(path: Path, _signature: tuple[int, int]) -> str:
    if path.suffix == ".py":  # Git may convert line endings.
        return hash_values(path.read_bytes().splitlines())
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _get_stat_signature(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:
        return 0, 0
    return status.st_mtime_ns, status.st_size


def _get_portable_name(path: Path) -> str:
    """Return `path` relative to the import path, so that it survives moving the project."""
    parents = [parent for parent in _get_import_directories() if path.is_relative_to(parent)]
    if parents:
        return path.relative_to(max(parents, key=lambda parent: len(parent.parts))).as_posix()
    return path.as_posix()


def _get_import_directories() -> list[Path]:
    return [Path(entry).resolve() for entry in [*sys.path, "."]]


@cache
def _get_library_directories() -> list[Path]:
    directories = [*site.getsitepackages(), site.getusersitepackages()]
    directories += [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")]
    return [Path(directory).resolve() for directory in directories]


@cache
def _install_audit_hook() -> None:
    def handle_event(event: str, args: tuple[Any, ...]) -> None:
        if event not in AUDIT_EVENTS:
            return
        # The import system lists every directory that it searches.
        if event == "os.listdir" and "importlib" in sys._getframe(1).f_code.co_filename:
            return
        for tracker in _active_trackers:
            tracker.handle_event(event, args)

    sys.addaudithook(handle_event)
