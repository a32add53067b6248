"""The terminal output of `compare.py script`."""

from collections import Counter
from pathlib import Path

from rich.table import Table as RichTable
from rich.text import Text

from mountaincar_ppo.cli.common import format_command, format_tensorboard_command
from mountaincar_ppo.cli.console import console, print_line, print_table
from mountaincar_ppo.cli.progress import LiveProgress
from mountaincar_ppo.reports.script_results import create_final_window_table
from mountaincar_ppo.script_checker.results import Check, CheckResult, ScriptProgress, ScriptResult

STATUS_STYLES = {"pass": "green", "fail": "bold red", "unknown": "yellow", "n/a": "dim"}
STATUS_LABELS = {"pass": "passed", "fail": "failed", "unknown": "unknown", "n/a": "not applicable"}
MAX_WIDTH = 100


class LiveScriptProgress(LiveProgress, ScriptProgress):
    """Shows the current stage's step count, and prints each check's result."""

    _title = ""
    _n_steps = _stage_start_step = 0

    def on_stage_start(self, title: str) -> None:
        self._title = title
        self._stage_start_step = self._n_steps

    def on_steps(self, n_steps: int) -> None:
        self._n_steps = n_steps
        if not self.should_refresh():
            return
        line = f"{self._title}: {n_steps - self._stage_start_step:,} steps"
        if console.is_terminal:
            self.update_display(Text(line))
        else:
            print_line(line)

    def on_check_end(self, check: Check, result: CheckResult) -> None:
        grid = RichTable.grid(padding=(0, 2))
        for width in (len("episode_boundary"), len("unknown"), None):
            grid.add_column(width=width, overflow="fold")
        status = Text(result.status, STATUS_STYLES[result.status])
        grid.add_row(check.name, status, Text(result.evidence))
        if result.status == "fail":
            grid.add_row("", "why", Text(check.why))
            grid.add_row("", "fix", Text(check.fix))
        console.print(grid, width=min(console.width, MAX_WIDTH))


def print_script_result(result: ScriptResult, log_folder: Path) -> None:
    """Print the warnings, the comparison table, the status counts and the diagnosis."""
    print_line("")
    for line in (*result.remarks, *result.failures):
        print_line(line)
    if result.late_episodes:
        print_table(create_final_window_table(result.env, result.late_episodes))
        print_line(f"\nTensorBoard: {format_tensorboard_command(log_folder)}")
        print_line(f"Curves:      {format_command('compare', 'runs', log_folder)}\n")

    counts = Counter(result.checks.values())
    totals = [f"{counts[key]} {label}" for key, label in STATUS_LABELS.items() if counts[key]]
    console.print(Text(f"{result.script}: {', '.join(totals)}.", style="bold"))
    if result.diagnosis:
        print_line(result.diagnosis)
