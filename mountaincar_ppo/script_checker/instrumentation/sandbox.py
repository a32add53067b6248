"""Contain a script's file writes and child processes. This guards against accidents, not attacks.

A run works in a copy of its directories, so relative paths and `__file__` resolve there. Python's
writes to other paths are redirected into the sandbox, and an audit hook denies other changes.
Where it is available, Landlock also restricts native code and child processes:
https://docs.kernel.org/userspace-api/landlock.html.
"""

import builtins
import ctypes
import io
import os
import shutil
import struct
import sys
import tempfile
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import torch

COPY_TREE, REDIRECT_TREE, TEMPORARY_TREE = "copy", "redirected", "tmp"
MAX_COPIED_ENTRIES, MAX_COPIED_BYTES = 500, 20 * 2**20  # per source directory and run
N_LINKED_ANCESTORS = 3
SANDBOX_VARIABLE = "MOUNTAINCAR_PPO_SANDBOX"
# Audit events that modify files, and how many of their leading arguments are paths.
WRITE_EVENTS = {
    "os.remove": 1,
    "os.rename": 2,
    "os.rmdir": 1,
    "shutil.rmtree": 1,
    "sqlite3.connect": 1,
}
# Landlock restricts truncation only from `TRUNCATE_ABI`, and never restricts metadata changes.
NON_LANDLOCK_EVENTS = {
    "os.truncate",
    "os.chmod",
    "os.chown",
    "os.utime",
    "os.setxattr",
    "os.removexattr",
}

# From the Linux headers.
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 36, 38
SYS_CREATE_RULESET, SYS_ADD_RULE, SYS_RESTRICT_SELF = 444, 445, 446
CREATE_RULESET_VERSION = 1
RULE_TYPE_PATH = 1
ACCESS_WRITE_FILE = 1 << 1
ACCESS_REMOVE_OR_MAKE = sum(1 << bit for bit in range(4, 13))
ACCESS_REFER, ACCESS_TRUNCATE = 1 << 13, 1 << 14
REFER_ABI, TRUNCATE_ABI = 2, 3  # the versions that introduced those two rights


class SandboxDirectory:
    """The directory tree under `root` to which one run may write."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self._has_landlock = get_landlock_abi() > 0

    def activate(self, script: Path, package: Path | None) -> Path:
        """Move this process into the sandbox, and return the path of the script's copy."""
        working_directory = Path.cwd()
        script_copy = self._map_path(script)
        script_copy.parent.mkdir(parents=True)
        self._map_path(working_directory).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(script, script_copy)
        for directory in dict.fromkeys(
            [script.parent, package or script.parent, working_directory]
        ):
            self._copy_tree(directory)
        if self._has_landlock:
            self._link_ancestor_entries(script.parent)
        os.chdir(self._map_path(working_directory))
        sys.path.insert(0, str(script_copy.parent))
        sys.dont_write_bytecode = True
        (self._root / TEMPORARY_TREE).mkdir()
        tempfile.tempdir = os.environ["TMPDIR"] = str(self._root / TEMPORARY_TREE)

        self._redirect_writes()
        if self._has_landlock:
            restrict_writes(self._root)
        sys.addaudithook(self._reject_external_write)
        return script_copy

    def _map_path(self, path: Path, tree: str = COPY_TREE) -> Path:
        return self._root.joinpath(tree, *path.parts[1:])

    def _copy_tree(self, source: Path) -> None:
        """Copy `source` breadth-first, up to `MAX_COPIED_ENTRIES` and `MAX_COPIED_BYTES`."""
        directories = deque([source])
        n_entries = 0
        remaining_bytes = MAX_COPIED_BYTES
        while directories:
            for path, size in _list_entries(directories.popleft()):
                target = self._map_path(path)
                n_entries += 1
                fits = n_entries <= MAX_COPIED_ENTRIES and size <= remaining_bytes
                if target.is_symlink() or target.is_file():
                    continue
                if path.is_dir() and (target.is_dir() or (fits and not _is_tool_directory(path))):
                    target.mkdir(exist_ok=True)
                    directories.append(path)
                elif path.is_file() and fits:
                    shutil.copy(path, target)
                    remaining_bytes -= size
                elif self._has_landlock:  # Otherwise native code could write through the link.
                    target.symlink_to(path)

    def _link_ancestor_entries(self, directory: Path) -> None:
        """Symlink the entries of the nearest ancestors, since many scripts read from `..`."""
        for ancestor in directory.parents[:N_LINKED_ANCESTORS]:
            with suppress(OSError):
                for path in islice(ancestor.iterdir(), MAX_COPIED_ENTRIES):
                    link = self._map_path(path)
                    if not os.path.lexists(link):
                        link.symlink_to(path)

    def _redirect_writes(self) -> None:
        original_open, original_mkdir, original_save = io.open, os.mkdir, torch.save

        def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            return original_open(self._redirect_path(file, mode), mode, *args, **kwargs)

        def make_directory(path: Any, *args: Any, **kwargs: Any) -> None:
            # An external directory is created in the sandbox when a file is redirected into it.
            if not self._resolve_external_path(path) or os.path.lexists(path):
                original_mkdir(path, *args, **kwargs)

        def save_object(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            original_save(obj, self._redirect_path(f, "w"), *args, **kwargs)  # opens `f` in C++

        vars(builtins)["open"] = vars(io)["open"] = open_file
        vars(os)["mkdir"] = make_directory
        vars(torch)["save"] = save_object

    def _redirect_path(self, file: Any, mode: str) -> Any:
        """Return the path to open instead of `file`, copying an external file on first write."""
        is_write = bool(set(mode) & set("wax+"))
        if not (is_write or (self._root / REDIRECT_TREE).is_dir()):
            return file  # Nothing has been redirected, so skip the slow path resolution.
        external = self._resolve_external_path(file)
        if external:
            target = self._map_path(external, REDIRECT_TREE)
            if is_write or target.is_file():
                file = target
        if is_write and isinstance(file, str | Path):
            # Scripts often write to an empty directory, which git does not store.
            Path(file).parent.mkdir(parents=True, exist_ok=True)
            if external and external.is_file() and "w" not in mode and not target.exists():
                shutil.copyfile(external, target)
        return file

    def _reject_external_write(self, event: str, args: tuple[Any, ...]) -> None:
        """Raise `PermissionError` for a change outside the sandbox that Landlock would allow."""
        n_paths = 0 if self._has_landlock else WRITE_EVENTS.get(event, 0)
        open_flags = os.O_TRUNC if self._has_landlock else os.O_TRUNC | os.O_WRONLY | os.O_RDWR
        if event in NON_LANDLOCK_EVENTS or (event == "open" and args[2] & open_flags):
            n_paths = 1
        for file in args[:n_paths]:
            if self._resolve_external_path(file):
                raise PermissionError(f"{event} is denied outside the sandbox: {file}")

    def _resolve_external_path(self, file: Any) -> Path | None:
        """Return the real path of `file`, or None if it is a device or is inside the sandbox."""
        if not isinstance(file, str | bytes | os.PathLike) or file == os.devnull:
            return None
        path = Path(os.path.realpath(os.fsdecode(file)))
        is_device = path.is_char_device() or path.is_fifo()
        return None if is_device or path.is_relative_to(self._root) else path


def _list_entries(directory: Path) -> list[tuple[Path, int]]:
    """Return readable paths and their sizes: directories and Python files first, then by size."""
    entries = []
    with suppress(OSError):
        for path in directory.iterdir():
            if os.access(path, os.R_OK):
                entries.append((path, path.stat().st_size if path.is_file() else 0))
    return sorted(
        entries, key=lambda entry: (entry[0].suffix not in ("", ".py"), entry[1], entry[0])
    )


def _is_tool_directory(directory: Path) -> bool:
    is_hidden = directory.name.startswith((".", "__pycache__"))
    return is_hidden or os.path.exists(directory / "pyvenv.cfg")  # noqa: PTH110


def get_landlock_abi() -> int:
    """Return the kernel's Landlock ABI version, or 0 if Landlock is unavailable."""
    if sys.platform != "linux":
        return 0
    return max(
        0, int(ctypes.CDLL(None).syscall(SYS_CREATE_RULESET, None, 0, CREATE_RULESET_VERSION))
    )


def restrict_writes(directory: Path) -> None:
    """Deny this process and its children write access outside `directory` and /dev."""
    rights = ACCESS_WRITE_FILE | ACCESS_REMOVE_OR_MAKE
    if get_landlock_abi() >= REFER_ABI:
        rights |= ACCESS_REFER
    if get_landlock_abi() >= TRUNCATE_ABI:
        rights |= ACCESS_TRUNCATE
    ruleset = _call_landlock(SYS_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for allowed_path in (directory, "/dev"):  # Semaphores and shared memory are in /dev/shm.
        descriptor = os.open(allowed_path, os.O_RDONLY)
        rule = struct.pack("=Qi", rights, descriptor)
        _call_landlock(SYS_ADD_RULE, ruleset, RULE_TYPE_PATH, rule, 0)
        os.close(descriptor)
    ctypes.CDLL(None).prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call_landlock(SYS_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _call_landlock(syscall_number: int, *args: int | bytes) -> int:
    result: int = ctypes.CDLL(None, use_errno=True).syscall(syscall_number, *args)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock system call {syscall_number} failed")
    return result


def become_subreaper(sandbox_root: Path) -> None:
    """Tag future children with `SANDBOX_VARIABLE` and, on Linux, adopt orphaned descendants."""
    os.environ[SANDBOX_VARIABLE] = str(sandbox_root)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_children() -> None:
    """Kill all descendants of this process, including those outside its process group."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()


def kill_orphans(sandbox_root: Path) -> None:
    """Kill a dead script's descendants, identified by their working directory or their tag."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_in_sandbox = Path(process.cwd()).is_relative_to(sandbox_root.resolve())
            if is_in_sandbox or process.environ().get(SANDBOX_VARIABLE) == str(sandbox_root):
                process.kill()
