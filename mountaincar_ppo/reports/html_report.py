"""Tables and figures, written as an HTML page with PNG and CSV files."""

import base64
import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

lazy import jinja2

from mountaincar_ppo.errors import InputError
from mountaincar_ppo.runs.file_utils import escape_csv_formula


class Table(NamedTuple):
    """A table of formatted cells, for the console or the HTML page."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    text_columns: int = 1  # The number of left-aligned columns. The others are numeric.
    conclusion: str = ""
    # Only HTML shows these.
    highlighted_cells: frozenset[tuple[int, int]] = frozenset()  # (row index, column index)
    full_names: Mapping[str, str] = {}  # by shortened name

    def _repr_html_(self) -> str:
        """Return the HTML that a notebook displays."""
        return Report("", tables=[self])._repr_html_()

    def drop_empty_columns(self) -> Table:
        """Return a table without the columns whose cells are all empty."""
        indices = [i for i in range(len(self.columns)) if any(row[i] for row in self.rows)]
        return self._replace(
            columns=[self.columns[i] for i in indices],
            rows=[[row[i] for i in indices] for row in self.rows],
        )


def format_number(value: float) -> str:
    """Format a number of unknown magnitude with at least four significant digits.

    >>> format_number(0.000123456), format_number(12.3456), format_number(123456.7)
    ('0.0001235', '12.35', '123,457')
    """
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


@dataclass
class Report:
    """The contents of a report. After `write_files`, `page` is the path of its HTML file."""

    title: str
    notes: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    # name: caption, PNG
    figures: dict[str, tuple[str, bytes]] = field(default_factory=dict, repr=False)
    csv_tables: dict[str, list[dict[str, object]]] = field(default_factory=dict, repr=False)
    appendix: list[Table] = field(default_factory=list, repr=False)  # not printed on the console
    page: Path | None = None

    def _repr_html_(self) -> str:
        """Return the HTML that a notebook displays."""
        return self._render_template("report_body.html")

    def add_figure(self, prefix: str, caption: str, png: bytes) -> None:
        """Add a figure named `<prefix>_<n>`, where n counts the figures with that prefix."""
        n_existing = sum(name.startswith(prefix) for name in self.figures)
        self.figures[f"{prefix}_{n_existing + 1}"] = caption, png

    def write_files(self, directory: Path) -> Self:
        """Write the HTML, PNG and CSV files, replacing those of an earlier report.

        :param directory: Output directory, which is created if necessary.
        :return: This report, with `page` set.
        :raises InputError: If `directory` cannot be created.
        """
        html = self._render_template("report.html")
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write the report to {directory}: {error.strerror}") from None
        for name, (_, png) in self.figures.items():
            _clear_path(directory / f"{name}.png").write_bytes(png)
        for name, rows in self.csv_tables.items():
            # The byte-order mark makes Excel decode the file as UTF-8.
            with _clear_path(directory / f"{name}.csv").open(
                "w", newline="", encoding="utf-8-sig"
            ) as file:
                columns = dict.fromkeys(key for row in rows for key in row)
                writer = csv.DictWriter(file, columns)
                writer.writeheader()
                writer.writerows(
                    {key: escape_csv_formula(cell) for key, cell in row.items()} for row in rows
                )
        self.page = _clear_path(directory / "report.html")
        self.page.write_text(html, encoding="utf-8")
        return self

    def _render_template(self, name: str) -> str:
        templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True
        )
        return templates.get_template(name).render(report=self, base64=base64.b64encode)


def _clear_path(path: Path) -> Path:
    """Delete `path` and return it, so that a write cannot follow a symbolic link."""
    path.unlink(missing_ok=True)
    return path
