"""Standard streams that tolerate closed descriptors, broken pipes and limited encodings."""

import codecs
import io
import os
import sys
from typing import Any, TextIO

# For encodings that lack these characters. Any other is written as an escape sequence.
ASCII_REPLACEMENTS = {"−": "-", "±": "+/-", "×": "x", "σ": "sigma", "≥": ">=", "≤": "<="}
ERROR_HANDLER = "ascii_replacement"


class _BrokenPipeSafeFile(io.FileIO):
    """A file that ignores a broken pipe, so that `train.py | head -1` continues training."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def configure_standard_streams() -> None:
    """Reconfigure stdout and stderr so that a closed reader or an encoding cannot raise."""
    # Fill closed standard descriptors, or the next opened file would receive native output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    codecs.register_error(ERROR_HANDLER, _replace_unencodable)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream and stream.isatty():
            stream.reconfigure(errors=ERROR_HANDLER)
        else:
            setattr(sys, name, _open_stream(descriptor, stream.encoding if stream else None))


def reserve_stdout() -> TextIO:
    """Return a private stream to stdout, and redirect all other output, native too, to stderr."""
    reserved = _open_stream(os.dup(1), sys.stdout.encoding)
    os.dup2(2, 1)
    return reserved


def _open_stream(descriptor: int, encoding: str | None) -> TextIO:
    raw = _BrokenPipeSafeFile(descriptor, "w", closefd=False)
    return io.TextIOWrapper(io.BufferedWriter(raw), encoding, ERROR_HANDLER, line_buffering=True)


def _replace_unencodable(error: Any) -> tuple[str, int]:
    missing = error.object[error.start : error.end]
    replacements = [
        ASCII_REPLACEMENTS.get(character) or ascii(character).strip("'") for character in missing
    ]
    return "".join(replacements), error.end
