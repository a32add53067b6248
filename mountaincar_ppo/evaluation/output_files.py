"""Validation and atomic writing of evaluate.py's output files."""

import codecs
import os
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from itertools import permutations, takewhile
from pathlib import Path

from mountaincar_ppo.errors import InputError
from mountaincar_ppo.runs.logger import COLUMNS
from mountaincar_ppo.runs.run import CONFIG, SB3_FILES, SB3_MODEL
from mountaincar_ppo.runs.script_runs import SCRIPT

# The first bytes of each kind of file that an output may replace.
GIF_SIGNATURE = b"GIF8"
PNG_SIGNATURE = b"\x89PNG"
TRACE_SIGNATURE = codecs.BOM_UTF8 + b"step,observation"


def get_plot_path(trace_path: Path) -> Path:
    """Return the path of the plot that accompanies a trace."""
    return trace_path.with_suffix(".png")


def validate_outputs(
    gif: Path | None, trace: Path | None, export_sb3: Path | None, export_onnx: Path | None
) -> None:
    """Check that the requested outputs can be written without destroying another file.

    A GIF may replace a GIF, and a trace may replace a trace and its plot. Exports replace nothing.

    :param gif: The value of `--gif`.
    :param trace: The value of `--trace`.
    :param export_sb3: The value of `--export-sb3`.
    :param export_onnx: The value of `--export-onnx`.
    :raises InputError: If a path has the wrong suffix, is in use or is not writable.
    """
    outputs: list[tuple[str, Path, bytes | None]] = []
    if gif:
        _validate_suffix("--gif", gif, ".gif")
        outputs.append(("--gif", gif, GIF_SIGNATURE))
    if trace:
        _validate_suffix("--trace", trace, ".csv")
        outputs.append(("--trace", trace, TRACE_SIGNATURE))
        # A PNG file without a trace of the same name is some other image.
        outputs.append(("--trace", get_plot_path(trace), PNG_SIGNATURE if trace.exists() else None))
    if export_sb3:
        if export_sb3.suffix.lower() == ".zip":
            raise InputError(f"--export-sb3 takes a directory for {SB3_MODEL}, got {export_sb3}")
        outputs += [("--export-sb3", export_sb3 / name, None) for name in SB3_FILES]
    if export_onnx:
        _validate_suffix("--export-onnx", export_onnx, ".onnx")
        outputs.append(("--export-onnx", export_onnx, None))

    for flag, path, signature in outputs:
        try:
            _validate_path(flag, path, signature)
        except OSError as error:
            raise InputError(f"{flag}: cannot write {path}: {error.strerror}") from None
    for (flag, path, _), (other_flag, other_path, _) in permutations(outputs, 2):
        if other_path.resolve().is_relative_to(path.resolve()):
            raise InputError(f"{flag} {path} conflicts with {other_flag} {other_path}")


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write each file under a temporary name, and rename them once all are complete.

    :param contents: The content of each path.
    :raises OSError: If writing fails. All new files and directories are then removed.
    """
    with ExitStack() as rollback:
        temporary_paths = {}
        for path, content in contents.items():
            for directory in reversed(_list_missing_parents(path)):
                directory.mkdir(exist_ok=True)
                rollback.callback(_remove_empty_directory, directory)
            temporary_paths[path] = path.with_name(f".{uuid.uuid4().hex}.partial")
            rollback.callback(temporary_paths[path].unlink, missing_ok=True)
            temporary_paths[path].write_bytes(content)
        for path, temporary_path in temporary_paths.items():
            if not path.exists():
                rollback.callback(path.unlink, missing_ok=True)
            temporary_path.replace(path)
        rollback.pop_all()


def _validate_suffix(flag: str, path: Path, suffix: str) -> None:
    if path.suffix.lower() != suffix:
        raise InputError(f"{flag} takes a file name that ends in {suffix}, got {path}")


def _validate_path(flag: str, path: Path, signature: bytes | None) -> None:
    """Reject `path` unless it is writable, and new or a file that starts with `signature`."""
    directory = path.parent.resolve()
    is_in_run = (directory / CONFIG).exists() or (directory / SCRIPT).exists()
    if is_in_run and path.name.lower() in (*COLUMNS, *SB3_FILES):
        raise InputError(f"{flag}: {path} is reserved for the run in {path.parent}")

    existing_parent = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not (existing_parent.is_dir() and os.access(existing_parent, os.W_OK | os.X_OK)):
        raise InputError(f"{flag}: {existing_parent} is not a writable directory")

    try:
        path.lstat()
    except FileNotFoundError:
        return
    if signature is None:
        raise InputError(f"{flag}: {path} already exists; choose another path")
    if not (path.is_file() and _has_signature(path, signature)):
        raise InputError(f"{flag}: {path} already exists, and is another kind of file")


def _has_signature(path: Path, signature: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(signature)) == signature


def _list_missing_parents(path: Path) -> list[Path]:
    return list(takewhile(lambda parent: not parent.exists(), path.parents))


def _remove_empty_directory(directory: Path) -> None:
    with suppress(OSError):  # Another process has written to it.
        directory.rmdir()
