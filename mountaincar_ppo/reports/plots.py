"""The shared plot style, and plots of learning curves and final returns as PNG bytes."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mountaincar_ppo.reports.grouping import SeedGroup
from mountaincar_ppo.reports.script_results import ScriptGroup
from mountaincar_ppo.reports.statistics import MIN_SEEDS_FOR_INTERVAL, compute_moving_average

# Matplotlib's default color cycle without its gray, and three more distinct colors.
COLORS = [f"C{index}" for index in (0, 1, 2, 3, 4, 5, 6, 8, 9)] + ["black", "navy", "gold"]
SCRIPT_COLORS = ["darkgreen", "crimson", "indigo", "teal", "sienna", "deeppink"]
GRAY = "#c4c8cc"
LINE_STYLES = ("-", "--", ":", "-.")
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "font.size": 9,
    "text.parse_math": False,  # A `$` in a preset name is literal text.
}
N_CURVE_POINTS = 300
AXES_HEIGHT = 3.4  # inches
MAX_BANDS = 5  # More interquartile bands would overlap.
MAX_LEGEND_ROWS = 24


def render_png(figure: Figure) -> bytes:
    """Render `figure` as a PNG image."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The font lacks some scripts.
        figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def wrap_text(text: str, width: int) -> str:
    """Wrap each line of `text` at `width` characters, truncating it after three lines."""
    lines = (textwrap.fill(line, width, max_lines=3, placeholder=" …") for line in text.split("\n"))
    return "\n".join(lines)


class Palette:
    """Assigns a color to each variant and a line style to each algorithm, across plots.

    :param ranked_groups: Groups, best first. Variants beyond the available colors are gray.
    :param scripts: Script groups, which use a separate set of colors.
    """

    def __init__(
        self, ranked_groups: Iterable[SeedGroup], scripts: Iterable[ScriptGroup] = ()
    ) -> None:
        groups = list(ranked_groups)
        self._algos = sorted({group.algo for group in groups})
        # Without line styles, each combination of variant and algorithm has its own color.
        self._has_line_styles = len({group.variant for group in groups}) > 1 and len(
            self._algos
        ) <= len(LINE_STYLES)
        keys = dict.fromkeys(self._get_color_key(group) for group in groups)
        self._colors = dict(zip(keys, COLORS, strict=False))
        self._colors.update(zip(scripts, SCRIPT_COLORS, strict=False))

    def get_color(self, group: SeedGroup | ScriptGroup) -> str:
        return self._colors.get(
            self._get_color_key(group) if isinstance(group, SeedGroup) else group, GRAY
        )

    def get_line_style(self, group: SeedGroup | ScriptGroup) -> str:
        if not self._has_line_styles or isinstance(group, ScriptGroup):
            return LINE_STYLES[0]
        return LINE_STYLES[self._algos.index(group.algo)]

    def _get_color_key(self, group: SeedGroup) -> object:
        return group.variant if self._has_line_styles else (group.variant, group.algo)


@rc_context(STYLE)
def plot_learning_curves(
    groups: Mapping[str, SeedGroup | ScriptGroup], palette: Palette, title: str
) -> bytes:
    """Plot the median over seeds of the training return's 10-episode moving average.

    :param groups: Groups by legend label, best first.
    :param palette: Colors and line styles.
    :param title: Title of the plot.
    :return: The PNG image.
    """
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    has_bands = len(groups) <= MAX_BANDS
    lines: list[Line2D] = []
    gray_lines: list[Line2D] = []
    labels = []
    for rank, (label, group) in enumerate(groups.items()):
        seed_curves = [(steps, returns) for steps, returns in group.curves if len(steps)]
        if not seed_curves:
            continue
        first_step = max(steps[0] for steps, _ in seed_curves)
        grid_steps = np.linspace(first_step, group.timesteps, N_CURVE_POINTS)
        curves = [
            np.interp(grid_steps, steps, compute_moving_average(returns))
            for steps, returns in seed_curves
        ]
        lower, median, upper = np.quantile(curves, [0.25, 0.5, 0.75], axis=0)
        color = palette.get_color(group)
        style = palette.get_line_style(group)
        if color == GRAY or len(lines) == MAX_LEGEND_ROWS:
            gray_lines += axes.plot(grid_steps, median, style, color=GRAY, linewidth=0.7, zorder=1)
            continue
        if has_bands and len(curves) < MIN_SEEDS_FOR_INTERVAL:  # too few for quartiles
            axes.plot(grid_steps, np.transpose(curves), color=color, alpha=0.35, linewidth=0.6)
        elif has_bands:
            axes.fill_between(grid_steps, lower, upper, color=color, alpha=0.2, linewidth=0)
        zorder = 3 - rank / len(groups)
        lines += axes.plot(grid_steps, median, style, color=color, linewidth=1.4, zorder=zorder)
        if len(seed_curves) > 1:
            label += f" ({len(seed_curves)} seeds)"
        labels.append(wrap_text(label, 110))
    if gray_lines:
        lines.append(gray_lines[-1])
        labels.append(f"{len(gray_lines)} lower-ranked groups")
    if any(len(group.runs) > 1 for group in groups.values()):
        title += "\nMedian over seeds"
        if has_bands:
            has_few_seeds = all(
                len(group.runs) < MIN_SEEDS_FOR_INTERVAL for group in groups.values()
            )
            title += (
                ", with a thin line per seed"
                if has_few_seeds
                else ", with the interquartile range shaded"
            )
    axes.set_title(wrap_text(title, 105))
    axes.set(
        xlabel="Environment steps",
        ylabel="Training return (10-episode moving average)",
        xlim=(0, None),
    )
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)

    # A manual layout in inches is faster than a layout engine, which measures every label.
    n_columns = 2 if max(map(len, labels), default=0) <= 52 else 1
    n_lines = sum(len(label.splitlines()) for label in labels)
    bottom_margin = 0.65 + 0.19 * math.ceil(n_lines / n_columns)
    top_margin = 0.17 * (len(axes.get_title().splitlines()) + 1)
    height = bottom_margin + AXES_HEIGHT + top_margin
    figure.set_size_inches(8, height)
    axes.set_position((0.12, bottom_margin / height, 0.84, AXES_HEIGHT / height))
    figure.legend(lines, labels, loc="lower center", ncols=n_columns, frameon=False, fontsize=8.5)
    return render_png(figure)


@rc_context(STYLE)
def plot_seed_returns(
    rows: Mapping[str, tuple[Sequence[float], str]], optimal_return: float | None = None
) -> bytes:
    """Plot one row of points per group, with a point per seed and a marker at the mean.

    :param rows: The seeds' returns and the color, by label.
    :param optimal_return: If given, it is marked with a dashed line.
    :return: The PNG image.
    """
    labels = [wrap_text(label, 60) for label in rows]
    row_height = 0.08 + 0.15 * max(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(8, 1.1 + row_height * len(rows)), layout="constrained")
    axes = figure.subplots()
    rng = np.random.default_rng(0)
    for row, (returns, color) in enumerate(rows.values()):
        y_positions = row + rng.uniform(-0.25, 0.25, len(returns))
        axes.plot(returns, y_positions, "o", color=color, markersize=4, alpha=0.75)
        axes.plot(np.mean(returns), row, "k|", markersize=12)
    if optimal_return is not None:
        axes.axvline(optimal_return, color="gray", linestyle="--", linewidth=1)
        axes.set_title(f"Dashed: optimal policy, {optimal_return:.2f}", loc="right", color="gray")
    axes.set_yticks(range(len(rows)), labels)
    axes.set(xlabel="Return (points: seeds; bar: mean)", ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    return render_png(figure)
