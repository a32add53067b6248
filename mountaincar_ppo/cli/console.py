"""Console output of lines and tables. Text is never interpreted as Rich markup."""

import re
import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from mountaincar_ppo.reports.html_report import Report, Table

console = Console(
    markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200
)


def print_line(text: str = "") -> None:
    """Print a line unwrapped, so that a command in it can be pasted."""
    console.print(text, soft_wrap=True)


def print_columns(
    columns: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1
) -> None:
    """Print a table, with the first `text_columns` left-aligned and the rest right-aligned."""
    widths = [max(map(len, cells)) + 2 for cells in zip(columns, *rows, strict=True)]
    is_too_wide = sum(widths) > console.width
    grid = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(columns):
        grid.add_column(
            column, justify="left" if index < text_columns else "right", overflow="fold"
        )
    for row in rows:
        # Move an interval below its value, and split a long one at its comma, so that no
        # variant name is wrapped inside a number.
        values = [
            re.sub(r" (?=\[|±)|(?<=[-\d.]{7},) ", "\n", cell) if is_too_wide else cell
            for cell in row[text_columns:]
        ]
        grid.add_row(*row[:text_columns], *values)
    console.print(grid)


def print_table(table: Table) -> None:
    console.print(f"\n{table.title}", style="bold")
    print_columns(table.columns, table.rows, table.text_columns)
    if table.conclusion:
        console.print(table.conclusion, style="bold", soft_wrap=True)  # It may contain a command.
    if table.note:
        console.print(table.note, style="dim")


def print_report(report: Report) -> None:
    for note in report.notes:
        console.print(note)
    for table in report.tables:
        print_table(table)
    print_line(f"\nReport: {report.page}")
