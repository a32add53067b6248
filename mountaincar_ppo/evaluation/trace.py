"""The steps of one episode, as a CSV file and a plot."""

import csv
import io
import math
from collections.abc import Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from mountaincar_ppo.envs.info_metrics import to_finite_number
from mountaincar_ppo.envs.observations import (
    Space,
    get_source_space,
    iter_leaf_spaces,
    unflatten_batch,
)
from mountaincar_ppo.envs.policy_evaluation import make_evaluation_env, run_episodes
from mountaincar_ppo.evaluation.output_files import get_plot_path, write_files
from mountaincar_ppo.evaluation.policy_loader import EvaluationTarget
from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.reports.plots import STYLE, render_png, wrap_text
from wrappers.types import Env, ResetResult, StepResult, Wrapper

MAX_PANELS_PER_GROUP = 12
MAX_PANEL_ROWS = 10

Columns = dict[str, list[float | None]]


class Step(NamedTuple):
    """One step of an episode. `observation` is the one that `action` was computed from."""

    observation: Array
    action: Array
    reward: float
    metrics: dict[str, float | None]


class RecordSteps(Wrapper):
    """Records the latest episode in `steps`, with the `info` values of `info_keywords`.

    Every value is copied, because an environment may modify its arrays in place.
    """

    def __init__(self, env: Env, info_keywords: Sequence[str] = ()) -> None:
        super().__init__(env)
        self._info_keywords = info_keywords
        self.steps: list[Step] = []

    def reset(self, **kwargs: Any) -> ResetResult:
        observation, info = self.env.reset(**kwargs)
        self._observation = np.array(observation)
        self.steps = []
        return observation, info

    def step(self, action: Any) -> StepResult:
        recorded_action = np.array(action)
        observation, reward, _, _, info = result = self.env.step(action)
        metrics = {keyword: to_finite_number(info.get(keyword)) for keyword in self._info_keywords}
        self.steps.append(Step(self._observation, recorded_action, float(reward), metrics))
        self._observation = np.array(observation)
        return result


def write_trace(
    path: Path, targets: Sequence[EvaluationTarget], seed: int, deterministic: bool
) -> str:
    """Run one episode, and write its steps to `path` and their plot to the matching `.png`.

    :param path: The CSV file.
    :param targets: The first is traced. If it is a run's snapshot, the run's last one is.
    :param seed: The seed of the episode.
    :param deterministic: Whether to use deterministic actions.
    :return: A message that names the files.
    """
    target = targets[0]
    if target.run:
        target = [other for other in targets if other.run == target.run][-1]
    keywords = target.info_keywords
    with RecordSteps(make_evaluation_env(target.task, keywords), keywords) as env:
        (episode,) = run_episodes(target.create_policy(seed), [env], seed, deterministic)

    column_groups = _group_columns(env.steps, env.observation_space, keywords)
    title = f"{target.label} on {target.task.env}: return {episode.shaped_return:.2f}"
    plot_path = get_plot_path(path)
    write_files({path: _format_csv(column_groups), plot_path: _plot_columns(column_groups, title)})
    return f"Wrote {path} and {plot_path} from {target.label} on {target.task.env}."


def _group_columns(steps: Sequence[Step], space: Space, keywords: Sequence[str]) -> list[Columns]:
    """Return the columns in four groups: observations, actions, reward and metrics."""
    return [
        _get_observation_columns(np.array([step.observation for step in steps]), space),
        _split_columns("action", np.array([step.action for step in steps])),
        {"reward": [step.reward for step in steps]},
        {f"info.{keyword}": [step.metrics[keyword] for step in steps] for keyword in keywords},
    ]


def _get_observation_columns(observations: Array, space: Space) -> Columns:
    """Return the columns of the observations as the environment gave them, before flattening."""
    source_space = get_source_space(space)
    if source_space is None:
        return _split_columns("observation", observations)
    batch = unflatten_batch(source_space, observations)
    columns: Columns = {}
    for path, _ in iter_leaf_spaces(source_space):
        name = ".".join(["observation", *map(str, path)])
        columns |= _split_columns(name, reduce(getitem, path, batch))
    return columns


def _split_columns(name: str, values: Array) -> Columns:
    """Return one column for each element of `values`, which has one row per step."""
    columns = values.reshape(len(values), -1).T.tolist()
    return {f"{name}_{index}": column for index, column in enumerate(columns)}


def _format_csv(column_groups: Sequence[Columns]) -> bytes:
    columns = {name: values for group in column_groups for name, values in group.items()}
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["step", *columns])
    writer.writerows(zip(range(len(columns["reward"])), *columns.values(), strict=True))
    return text.getvalue().encode("utf-8-sig")  # Excel detects UTF-8 by the byte-order mark.


@rc_context(STYLE)
def _plot_columns(column_groups: Sequence[Columns], title: str) -> bytes:
    """Return a PNG image with one panel per column and one color per group."""
    panels = [
        (name, group[name], f"C{index}")
        for index, group in enumerate(column_groups)
        for name in list(group)[:MAX_PANELS_PER_GROUP]
    ]
    if len(panels) < sum(map(len, column_groups)):
        title += f"\nOnly the first {MAX_PANELS_PER_GROUP} columns of each group are plotted."
    n_columns = math.ceil(len(panels) / MAX_PANEL_ROWS)
    n_rows = math.ceil(len(panels) / n_columns)
    figure = Figure(figsize=(5 + 3 * n_columns, 0.8 + 1.1 * n_rows), layout="constrained")
    figure.suptitle(wrap_text(title, 90))
    for index, (name, values, color) in enumerate(panels):
        column, row = divmod(index, n_rows)
        axes = figure.add_subplot(n_rows, n_columns, row * n_columns + column + 1)
        marker = "." if None in values else ""  # An isolated value has no line segment.
        axes.plot(np.array(values, float), color=color, linewidth=1.2, marker=marker)
        axes.set_title(wrap_text(name, 40), loc="left", fontsize=9)
        axes.set_xlim(0, len(values))
        axes.grid(alpha=0.3)
    figure.supxlabel("Step", fontsize=9)
    return render_png(figure)
