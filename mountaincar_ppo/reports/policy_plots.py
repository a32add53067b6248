"""Heatmaps of a policy's actions and values over a 2D state space, and of the optimal ones."""

import math
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mountaincar_ppo.envs.mountain_car import StateGrid, TaskMetadata
from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.reports.grouping import SeedGroup
from mountaincar_ppo.reports.plots import STYLE, render_png
from mountaincar_ppo.reports.reference_policies import (
    RESOLUTION,
    ActionHeatmap,
    compute_action_heatmap,
    get_grid_states,
    get_optimal_values,
)
from mountaincar_ppo.runs.loading import load_run_policy

PANEL_HEIGHT, BOTTOM_MARGIN, TITLE_LINE_HEIGHT = 2.2, 0.5, 0.16  # inches
TITLE_WIDTH = 32  # characters

ACTION_HEATMAP_CAPTION = (
    "Each policy's deterministic action in every state: red is force to the right, blue is force"
    " to the left, and gray is no force. The black line is one episode, starting at the dot. To"
    " gain energy, the force must have the sign of the velocity: red in the upper half and blue in"
    " the lower half. The trajectory then spirals out to the goal (dotted). A heatmap that barely"
    " changes from top to bottom shows a policy that ignores the velocity, and stays in the valley."
)


@rc_context(STYLE)
def plot_action_heatmaps(
    groups: Mapping[str, SeedGroup], grid: StateGrid, optimal_heatmap: ActionHeatmap
) -> bytes:
    """Plot the actions and one trajectory of each group's median run and of the optimal policy."""
    heatmaps = {}
    for label, group in groups.items():
        run = group.median_run
        title = f"{label}, seed\N{NO-BREAK SPACE}{run.config.seed}"
        heatmaps[title] = compute_action_heatmap(load_run_policy(run), group.task, grid)
    heatmaps["Optimal policy"] = optimal_heatmap

    figure, panels = _create_panels(heatmaps, grid)
    for axes, title in zip(panels, heatmaps, strict=True):
        actions, trajectory, shaped_return = heatmaps[title]
        image = _draw_heatmap(axes, grid, actions, cmap="coolwarm", vmin=-1, vmax=1)
        axes.plot(*trajectory.T, "k-", linewidth=1.2)
        axes.plot(*trajectory[0], "ko", markersize=4)
        outcome = f"return {shaped_return:.1f} in {len(trajectory) - 1} steps"
        axes.set_title(f"{textwrap.fill(title, TITLE_WIDTH)}\n{outcome}", fontsize=9, y=1)
    _add_colorbar(figure, image, "Force")
    return render_png(figure)


@rc_context(STYLE)
def plot_value_heatmaps(groups: Mapping[str, SeedGroup], metadata: TaskMetadata) -> bytes:
    """Plot the critic of each group's median run, and the optimal value function.

    The optimal values match the critics' target: the training reward, `gamma` and an infinite
    horizon. All `groups` must therefore have the same `step_penalty` and `gamma`.
    """
    config = next(iter(groups.values())).config
    settings = config.settings
    grid = metadata.state_grid
    states = get_grid_states(grid)
    values_by_title = {
        f"Critic: {label}": load_run_policy(group.median_run).predict_values(states)
        for label, group in groups.items()
    }
    values_by_title[f"Optimal values, γ = {settings.gamma}"] = get_optimal_values(
        config.env, metadata, settings.step_penalty, settings.gamma
    )
    all_values = np.concatenate(list(values_by_title.values()))
    color_range = {"vmin": all_values.min(), "vmax": all_values.max()}
    figure, panels = _create_panels(values_by_title, grid)
    for axes, title in zip(panels, values_by_title, strict=True):
        image = _draw_heatmap(axes, grid, values_by_title[title], cmap="viridis", **color_range)
        axes.set_title(textwrap.fill(title, TITLE_WIDTH), fontsize=9, y=1)
    _add_colorbar(figure, image, "Expected discounted return")
    return render_png(figure)


def _create_panels(titles: Iterable[str], grid: StateGrid) -> tuple[Figure, list[Axes]]:
    """Create a figure with a manual layout, which is faster than a layout engine."""
    line_counts = [len(textwrap.wrap(title, TITLE_WIDTH)) for title in titles]
    title_height = TITLE_LINE_HEIGHT * (max(line_counts) + 2)
    n_panels = len(line_counts)
    n_columns = 2 if n_panels in (2, 4) else 3
    n_rows = math.ceil(n_panels / n_columns)
    height = n_rows * (title_height + PANEL_HEIGHT + BOTTOM_MARGIN)
    figure = Figure(figsize=(9, height))
    gridspec = figure.add_gridspec(
        n_rows,
        n_columns,
        left=0.08,
        right=0.89,
        bottom=BOTTOM_MARGIN / height,
        top=1 - title_height / height,
        wspace=0.06,
        hspace=(title_height + BOTTOM_MARGIN) / PANEL_HEIGHT,
    )
    panels = [figure.add_subplot(gridspec[index]) for index in range(n_panels)]
    for index, axes in enumerate(panels):
        axes.set_xlabel(grid.labels[0])
        axes.locator_params(nbins=4)
        if index % n_columns == 0:
            axes.set_ylabel(grid.labels[1])
        else:
            axes.set_yticks([])
    return figure, panels


def _add_colorbar(figure: Figure, image: Any, label: str) -> None:
    figure.colorbar(image, figure.add_axes((0.905, 0.2, 0.015, 0.55)), label=label)


def _draw_heatmap(axes: Axes, grid: StateGrid, data: Array, **imshow_kwargs: Any) -> Any:
    pixels = data.reshape(RESOLUTION, RESOLUTION)
    axes.axvline(grid.goal, color="k", linestyle=":", linewidth=1)
    return axes.imshow(pixels, extent=grid.extent, origin="lower", aspect="auto", **imshow_kwargs)
