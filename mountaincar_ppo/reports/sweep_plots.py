"""Plots of a sweep: the return against each setting, and a heatmap for two settings."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from mountaincar_ppo.config.values import format_value, sort_unique_values
from mountaincar_ppo.reports.grouping import SeedGroup
from mountaincar_ppo.reports.plots import STYLE, Palette, render_png, wrap_text
from mountaincar_ppo.reports.ranking import Ranking

MAX_PANELS = 9
MAX_TICKS = 12
ROTATED_TICK_STYLE: dict[str, Any] = {"rotation": 45, "ha": "right"}


def plot_sweep_figures(ranking: Ranking, palette: Palette) -> Iterator[tuple[str, str, bytes]]:
    """Yield the file prefix, caption and PNG of each plot, per swept algorithm and preset."""
    groups_by_preset: defaultdict[str, list[SeedGroup]] = defaultdict(list)
    for group in ranking.groups:
        label = f"{group.algo_label}, {group.config.preset}"
        groups_by_preset[label].append(group)
    for label, preset_groups in groups_by_preset.items():
        groups, swept = _find_sweep(preset_groups)
        if not (swept and groups[0].runs):
            continue
        caption = f"{label}: each variant's mean return and range over seeds, by setting."
        yield "settings", caption, _plot_return_by_setting(ranking, groups, swept, palette)
        if len(swept) == 2 and max(map(len, swept.values())) <= 2 * MAX_TICKS:
            caption = f"{label}: mean return over seeds. A cell is blank if no run finished."
            yield "heat_map", caption, _plot_return_heatmap(ranking, groups, swept)


def _find_sweep(preset_groups: Sequence[SeedGroup]) -> tuple[list[SeedGroup], dict[str, list[Any]]]:
    """Return the groups that belong to the main sweep, and the values of each swept setting.

    A setting is swept if one command tried several values of it. Other commands may add values.
    """
    groups_by_command: defaultdict[str, list[SeedGroup]] = defaultdict(list)
    for group in preset_groups:
        for command in {run.command for run in group.runs + group.failed}:
            groups_by_command[command].append(group)
    sweep_groups = max(groups_by_command.values(), key=len)
    overridden_keys = {
        key for group in sweep_groups for key in group.config.overridden_preset_values
    }
    all_keys = dict.fromkeys(
        key for group in [*sweep_groups, *preset_groups] for key in group.settings
    )
    keys = [
        key
        for key in all_keys
        if key in overridden_keys and _has_multiple_values(key, sweep_groups)
    ]
    fixed_keys = [key for key in all_keys if not _has_multiple_values(key, sweep_groups)]
    groups = [
        group
        for group in preset_groups
        if all(_get_setting(group, key) == _get_setting(sweep_groups[0], key) for key in fixed_keys)
    ]
    return groups, {
        key: sort_unique_values(_get_setting(group, key) for group in groups) for key in keys
    }


def _get_setting(group: SeedGroup, key: str) -> Any:
    """Return a setting's value. A generic algorithm omits those that have the library's default."""
    return group.settings.get(key, "default")


def _has_multiple_values(key: str, groups: Sequence[SeedGroup]) -> bool:
    return any(_get_setting(group, key) != _get_setting(groups[0], key) for group in groups)


@rc_context(STYLE)
def _plot_return_by_setting(
    ranking: Ranking, groups: Sequence[SeedGroup], swept: dict[str, list[Any]], palette: Palette
) -> bytes:
    keys = list(swept)[:MAX_PANELS]
    n_columns = 2 if len(keys) == 4 else min(3, len(keys))
    n_rows = math.ceil(len(keys) / n_columns)
    figure = Figure(figsize=(8, 0.3 + 3 * n_rows), layout="constrained")
    panels = figure.subplots(n_rows, n_columns, sharey=True, squeeze=False)
    for key, axes in zip(keys, panels.flat, strict=False):
        values = swept[key]
        max_means = []
        for index, value in enumerate(values):
            members = [group for group in groups if _get_setting(group, key) == value]
            returns = [ranking.get_returns(group) for group in members]
            # Offset the variants that share this value, so that they do not overlap.
            x_positions = index + np.linspace(-0.35, 0.35, len(members) + 2)[1:-1]
            colors = [palette.get_color(group) for group in members]
            means = list(map(np.mean, returns))
            axes.vlines(
                x_positions, list(map(min, returns)), list(map(max, returns)), colors, linewidth=1
            )
            axes.scatter(x_positions, means, 22, colors, zorder=3)
            max_means.append(max(means))
        axes.plot(max_means, color="k", linewidth=0.8, linestyle=":", zorder=1)
        ticks = range(0, len(values), math.ceil(len(values) / MAX_TICKS))
        labels = [format_value(values[tick])[:24] for tick in ticks]
        is_crowded = len("".join(labels)) * n_columns > 60
        axes.set_xticks(ticks, labels, **(ROTATED_TICK_STYLE if is_crowded else {}))
        axes.set_xlabel(key)
        axes.grid(axis="y", alpha=0.3)
    for axes in panels.flat[len(keys) :]:
        axes.remove()
    for axes in panels[:, 0]:
        axes.set_ylabel("Return (dotted: maximum per value)")
    return render_png(figure)


@rc_context(STYLE)
def _plot_return_heatmap(
    ranking: Ranking, groups: Sequence[SeedGroup], swept: dict[str, list[Any]]
) -> bytes:
    (row_key, rows), (column_key, columns) = sorted(swept.items(), key=lambda item: len(item[1]))
    means = np.full((len(rows), len(columns)), np.nan)
    for group in groups:
        cell = (
            rows.index(_get_setting(group, row_key)),
            columns.index(_get_setting(group, column_key)),
        )
        means[cell] = np.mean(ranking.get_returns(group)) if group.runs else np.nan
    figure = Figure(figsize=(8, 1.5 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(means, cmap="viridis", origin="lower", aspect="auto")
    figure.colorbar(image, label="Return")
    for (row, column), mean in np.ndenumerate(means):
        if len(columns) <= MAX_TICKS and not np.isnan(mean):
            text_color = "k" if np.asarray(image.norm(mean)) > 0.55 else "w"
            axes.text(column, row, f"{mean:.1f}", ha="center", va="center", color=text_color)
    tick_style = ROTATED_TICK_STYLE if len(columns) > 8 else {}
    axes.set_xticks(
        range(len(columns)), [wrap_text(format_value(value), 16) for value in columns], **tick_style
    )
    axes.set_yticks(range(len(rows)), [wrap_text(format_value(value), 24) for value in rows])
    axes.set(xlabel=column_key, ylabel=row_key)
    return render_png(figure)
