"""Display of training progress in a notebook, read from each run's updates.csv."""

import math
import sys
from collections import deque
from collections.abc import Sequence
from html import escape
from time import monotonic
from typing import Any

lazy from IPython import display

from mountaincar_ppo.runs.logger import UpdateRow, read_last_update
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training.executor import Progress

REFRESH_SECONDS = 0.5
MAX_BARS = MAX_STATUS_LINES = 16
COLUMNS = ("Run", "", "Steps", "Steps/s", "Return (last 10)")


def is_notebook() -> bool:
    """Return whether this process is an IPython kernel, without importing IPython."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookProgress(Progress):
    """Updates one cell output with the latest status lines, and a bar for each running run."""

    def __init__(self) -> None:
        handle_class: Any = display.DisplayHandle  # IPython does not annotate it.
        self._handle = handle_class()
        self._handle.display({"text/plain": "Starting"}, raw=True)
        self._lines: deque[str] = deque(maxlen=MAX_STATUS_LINES)
        self._next_refresh_time = 0.0

    def on_poll(self, runs: Sequence[Run]) -> None:
        if monotonic() >= self._next_refresh_time:
            self._next_refresh_time = monotonic() + REFRESH_SECONDS
            self._update_output(runs[:MAX_BARS])

    def report_status(self, line: str) -> None:
        self._lines.append(line)
        self._update_output([])
        self._next_refresh_time = 0.0  # The next poll restores the bars of the other runs.

    def _update_output(self, runs: Sequence[Run]) -> None:
        text = "\n".join(self._lines)
        html = f"<pre>{escape(text)}</pre>"
        if runs:
            header = "".join(f"<th>{column}</th>" for column in COLUMNS)
            rows = "".join(_format_row(run, read_last_update(run.path)) for run in runs)
            html += f"<table><tr>{header}</tr>{rows}</table>"
        self._handle.update({"text/plain": text, "text/html": html}, raw=True)


def _format_row(run: Run, update: UpdateRow | None) -> str:
    step = update.step if update else 0
    total_steps = run.config.settings.total_steps
    cells = [
        escape(run.short_name),
        f'<progress value="{step:.0f}" max="{total_steps}"></progress>',
        f"{step:,.0f} of {total_steps:,}",
    ]
    if update:
        cells.append(f"{step / update.seconds:,.0f}")
        cells.append("-" if math.isnan(update.last10_return) else f"{update.last10_return:.1f}")
    return "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"
