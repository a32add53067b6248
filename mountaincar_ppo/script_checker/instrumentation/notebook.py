"""Run a notebook's code cells in order, skipping magics and shell commands."""

import linecache
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

lazy import nbformat
lazy from IPython.core.inputtransformer2 import TransformerManager

# These magics only time or silence the Python code after them, so that code must still run.
TRANSPARENT_MAGICS = re.compile(r"\A\s*%%(time|capture|prun)\b.*|(?<![^\n])( *)%time +")


class SkipCell(BaseException):
    """Raised when a cell steps an environment other than the one being checked."""


class StubShell:
    """Ignores the calls into which IPython transforms magics and shell commands."""

    def __getattr__(self, name: str) -> Callable[..., list[str]]:
        return lambda *_, **__: []


def iter_code_cells(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each code cell's number and Python source. Numbering includes Markdown cells."""
    parse_notebook: Any = nbformat.reads
    notebook = parse_notebook(path.read_text(encoding="utf-8-sig"), as_version=4)
    for number, cell in enumerate(notebook.cells, start=1):
        if cell.cell_type == "code":
            yield number, _convert_to_python(cell.source)


def run_notebook(path: Path, has_created_env: Callable[[], bool]) -> None:
    """Execute the cells. `has_created_env` tells whether the checked environment exists yet."""
    main_module = sys.modules["__main__"] = ModuleType("__main__")
    vars(main_module).update(get_ipython=StubShell, display=print)
    has_skipped = False
    for number, source in iter_code_cells(path):
        name = f"{path.name}, cell {number}"
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        try:
            exec(compile(source, name, "exec"), vars(main_module))
        except SkipCell:
            has_skipped = True
        except Exception:
            # Tolerate cells that use the results of a skipped cell.
            if has_created_env() or not has_skipped:
                raise


def _convert_to_python(source: str) -> str:
    """Transform IPython syntax into Python, preserving line numbers."""
    source = TRANSPARENT_MAGICS.sub(lambda match: match[2] or "", source)
    n_blank_lines = source[: -len(source.lstrip())].count("\n")  # IPython strips these.
    transformer_class: Any = TransformerManager
    return "\n" * n_blank_lines + str(transformer_class().transform_cell(source))
