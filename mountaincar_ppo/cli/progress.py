"""Live display of training progress, read from each run's updates.csv."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from types import TracebackType
from typing import Self

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table as RichTable

from mountaincar_ppo.cli.common import format_command
from mountaincar_ppo.cli.console import console, print_line
from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.reports.variant_names import format_run_name
from mountaincar_ppo.runs.logger import UpdateRow, read_last_update
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.runs.trust import TRAINING_CODE_KEYS, list_untrusted_imports
from mountaincar_ppo.training.executor import Progress

REFRESH_SECONDS = 0.25
MIN_LOG_INTERVAL_SECONDS = 15
MAX_LOG_INTERVAL_SECONDS = 600
MAX_BARS = 16


class LiveProgress(Progress):
    """Displays a progress bar per run on a terminal, and periodic log lines otherwise.

    If its `with` block raises, it prints the command that resumes training.
    """

    def __init__(self) -> None:
        # No refresh thread, because workers are forked while the display is active.
        self._live = Live(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._resume_command: str | None = None
        self._variants: set[str] = set()
        self._interval = REFRESH_SECONDS if console.is_terminal else MIN_LOG_INTERVAL_SECONDS
        self._next_refresh_time = monotonic() + self._interval

    def __enter__(self) -> Self:
        if console.is_terminal:
            self._live.start()
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self._live.stop()
        if error_type and self._resume_command:
            hint = f"To resume from the last checkpoints:\n  {self._resume_command}"
            print(f"\nStopped. {hint}", file=sys.stderr)

    def on_start(self, directory: Path, configs: Sequence[RunConfig]) -> None:
        self._variants = {config.variant for config in configs}
        flags = get_trust_flags(configs, TRAINING_CODE_KEYS)
        self._resume_command = format_command("train", "--resume", directory, *flags)

    def on_poll(self, runs: Sequence[Run]) -> None:
        if not self.should_refresh():
            return
        updates = {run: update for run in runs[:MAX_BARS] if (update := read_last_update(run.path))}
        if console.is_terminal:
            self.update_display(_create_progress_table(updates, self._variants))
            return
        for run, update in updates.items():
            steps, speed, last10, best = _format_metrics(update)
            name = format_run_name(run, self._variants)
            print_line(f"{name}: {steps} steps, {speed}/s, last 10 {last10}, best {best}")

    def report_status(self, line: str) -> None:
        print_line(line)

    def print_resume_hint(self, n_failed: int, n_runs: int) -> None:
        print_line(
            f"{n_failed} of {n_runs} runs failed; see error.txt in the run directory. To resume:"
        )
        print_line(f"  {self._resume_command}")

    def should_refresh(self) -> bool:
        """Return whether a refresh is due, and schedule the next. Each log interval doubles."""
        if monotonic() < self._next_refresh_time:
            return False
        if not console.is_terminal:
            self._interval = min(2 * self._interval, MAX_LOG_INTERVAL_SECONDS)
        self._next_refresh_time = monotonic() + self._interval
        return True

    def update_display(self, renderable: RenderableType) -> None:
        self._live.update(renderable, refresh=True)


def get_trust_flags(configs: Sequence[RunConfig], keys: tuple[str, ...]) -> list[str]:
    """Return `--trust` if the settings in `keys` name untrusted code in any config."""
    if any(list_untrusted_imports(config, keys) for config in configs):
        return ["--trust"]
    return []


def _create_progress_table(updates: dict[Run, UpdateRow], variants: set[str]) -> RenderableType:
    if not updates:
        return "Starting (the first in-house run also compiles)"
    grid = RichTable("Run", "", "Steps", "Steps/s", "Last 10", "Best", box=None, pad_edge=False)
    for run, update in updates.items():
        bar = ProgressBar(run.config.settings.total_steps, update.step, width=16)
        grid.add_row(format_run_name(run, variants), bar, *_format_metrics(update))
    return grid


def _format_metrics(update: UpdateRow) -> list[str]:
    metrics = [f"{update.step:,.0f}", f"{update.step / update.seconds:,.0f}"]
    for value in (update.last10_return, update.best_return):
        metrics.append("-" if math.isnan(value) else f"{value:.1f}")
    return metrics
