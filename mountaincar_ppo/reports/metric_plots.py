"""Plots of the losses, the KL divergence and the explained variance during training."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.reports.grouping import SeedGroup
from mountaincar_ppo.reports.plots import STYLE, Palette, render_png
from mountaincar_ppo.reports.statistics import MIN_SEEDS_FOR_INTERVAL
from mountaincar_ppo.reports.training_metrics import METRIC_TAGS, read_training_metrics

PANEL_HEIGHT, PANEL_GAP, TOP_MARGIN, LEGEND_ROW_HEIGHT = 1.7, 0.55, 0.3, 0.19  # inches
MIN_EXPLAINED_VARIANCE = -1  # It has no lower bound, and an untrained critic would set the scale.

METRICS_CAPTION = (
    "Training metrics per update: the median over seeds, with the interquartile range shaded for"
    f" {MIN_SEEDS_FOR_INTERVAL} or more seeds. The KL divergence measures how much an update"
    " changes the policy. The explained variance is 1 for a perfect critic and 0 for a constant"
    f" one; values below {MIN_EXPLAINED_VARIANCE} are cut off. Losses are comparable only"
    " within one algorithm and reward scale."
)


@rc_context(STYLE)
def plot_training_metrics(groups: Mapping[str, SeedGroup], palette: Palette) -> bytes | None:
    """Plot one panel for each metric that a group has logged.

    :param groups: Groups by legend label.
    :param palette: Colors and line styles.
    :return: The PNG image, or None if no group has logged a metric.
    """
    runs_by_label = {
        label: list(map(read_training_metrics, group.runs)) for label, group in groups.items()
    }
    logged = {metric for runs in runs_by_label.values() for run in runs for metric in run}
    metrics = [metric for metric in METRIC_TAGS if metric in logged]
    if not metrics:
        return None
    n_legend_columns = 2 if max(map(len, groups)) <= 52 else 1
    figure, panels = _create_panels(len(metrics), math.ceil(len(groups) / n_legend_columns))
    lines = {}
    for metric, axes in zip(metrics, panels, strict=True):
        for label, group in groups.items():
            if curves := [run[metric] for run in runs_by_label[label] if metric in run]:
                style = palette.get_line_style(group)
                lines[label] = _draw_median(axes, curves, palette.get_color(group), style)
        axes.set_title(metric, fontsize=9, y=1)  # An explicit `y` skips measuring the labels.
        axes.set_xlim(0, None)
        if metric == "Explained variance":
            axes.set_ylim(max(MIN_EXPLAINED_VARIANCE, min(0, axes.get_ylim()[0])), 1.05)
    figure.legend(lines.values(), lines, loc="lower center", ncols=n_legend_columns, frameon=False)
    return render_png(figure)


def _create_panels(n_panels: int, n_legend_rows: int) -> tuple[Figure, list[Axes]]:
    """Create a figure with a manual layout, which is faster than a layout engine."""
    n_columns = min(2, n_panels)
    n_rows = math.ceil(n_panels / n_columns)
    bottom_margin = 0.65 + LEGEND_ROW_HEIGHT * n_legend_rows
    height = bottom_margin + n_rows * (PANEL_HEIGHT + PANEL_GAP) - PANEL_GAP + TOP_MARGIN
    figure = Figure(figsize=(8, height))
    gridspec = figure.add_gridspec(
        n_rows,
        n_columns,
        left=0.09,
        right=0.97,
        bottom=bottom_margin / height,
        top=1 - TOP_MARGIN / height,
        wspace=0.22,
        hspace=PANEL_GAP / PANEL_HEIGHT,
    )
    panels = [figure.add_subplot(gridspec[index]) for index in range(n_panels)]
    for axes in panels:
        axes.locator_params(nbins=5)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    for axes in panels[-n_columns:]:
        axes.set_xlabel("Environment steps")
    return figure, panels


def _draw_median(
    axes: Axes, curves: Sequence[tuple[Array, Array]], color: str, line_style: str
) -> Line2D:
    """Draw the median of `curves`. Each counts only within the steps that it covers."""
    grid_steps = max((steps for steps, _ in curves), key=len)
    values = [np.interp(grid_steps, *curve, left=np.nan, right=np.nan) for curve in curves]
    quantile = np.nanquantile if np.isnan(values).any() else np.quantile  # The first is slow.
    lower, median, upper = quantile(values, [0.25, 0.5, 0.75], axis=0)
    if len(curves) >= MIN_SEEDS_FOR_INTERVAL:
        axes.fill_between(grid_steps, lower, upper, color=color, alpha=0.2, linewidth=0)
    marker = "o" if len(grid_steps) == 1 else ""
    return axes.plot(grid_steps, median, line_style, color=color, linewidth=1.2, marker=marker)[0]
