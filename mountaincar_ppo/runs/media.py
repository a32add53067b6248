"""A run's histograms, heatmaps and animation in TensorBoard."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.envs.mountain_car import get_task_metadata
from mountaincar_ppo.envs.policy_evaluation import SELECTION_SEED, run_episodes
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import format_error
from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.runs.animation import can_animate, record_animation
from mountaincar_ppo.runs.heatmaps import ACTION_STYLE, VALUE_STYLE, draw_heatmap, get_cell_centers
from mountaincar_ppo.runs.logger import RunLogger
from mountaincar_ppo.runs.tensorboard import (
    MEDIA_ERROR_TAG,
    create_histogram_summary,
    create_image_summary,
    encode_text_event,
)

MAX_MEDIA_STEPS = 30  # per run, which keeps the media under 1 MB at any `eval_freq`


class TrajectoryRecorder:
    """A policy wrapper that records the observations of the first sub-environment.

    The heatmaps thereby reuse an episode of the periodic evaluation.

    :param policy: The policy.
    """

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self._observations: list[Array] = []
        self._latest_batch: Array | None = None

    def predict(
        self, observation: Array, state: Any = None, *, deterministic: bool = False
    ) -> tuple[Array, Any]:
        """Record the first row of `observation`, and return the policy's prediction."""
        self._observations.append(observation[0].copy())
        self._latest_batch = observation
        actions, state = self.policy.predict(observation, state, deterministic=deterministic)
        return actions, state

    def get_trajectory(self) -> Array:
        """Return one row per observation. `run_episodes` leaves the terminal one in its batch."""
        if self._latest_batch is None:
            return np.empty(0)
        return np.array([*self._observations, self._latest_batch[0]])


class MediaLogger:
    """Logs the media that apply to a run. It uses none of the training's random generators.

    :param config: The run's configuration.
    :param logger: The run's open logs.
    """

    def __init__(self, config: RunConfig, logger: RunLogger) -> None:
        self._logger = logger
        self._task = Task.from_config(config)
        self.interval: int | None = None  # in steps; a multiple of `eval_freq`
        if config.eval_freq:
            n_evaluations = config.settings.n_timesteps / config.eval_freq
            self.interval = config.eval_freq * math.ceil(n_evaluations / MAX_MEDIA_STEPS)

    def log_histograms(self, step: int, samples: dict[str, Array]) -> None:
        """Log a histogram of each array in `samples`, under its tag."""
        for tag, values in samples.items():
            with self._log_errors(tag):
                self._logger.log_summary(step, create_histogram_summary(tag, values))

    def log_heatmaps(self, step: int, recorder: TrajectoryRecorder) -> None:
        """Log the actions and the values of a feed-forward policy, if the task has a state grid.

        :param step: The training step.
        :param recorder: The policy. If it has recorded no episode, it runs one.
        """
        policy = recorder.policy
        metadata = get_task_metadata(self._task)
        # A custom wrapper may change the observations.
        if not metadata or self._task.is_custom or getattr(policy, "recurrent", False):
            return
        grid = metadata.state_grid
        states = get_cell_centers(grid)
        with self._log_errors("heatmaps"):
            if not recorder.get_trajectory().size:
                with self._task.make() as env:
                    run_episodes(recorder, [env], SELECTION_SEED)
            trajectory = recorder.get_trajectory()
            actions, _ = policy.predict(states, deterministic=True)
            image = draw_heatmap(actions, (-1, 1), trajectory, grid, ACTION_STYLE)
            self._log_image(step, "policy/action_heatmap", image)
            if hasattr(policy, "predict_values"):
                values = policy.predict_values(states)
                limits = float(values.min()), float(values.max())
                image = draw_heatmap(values, limits, trajectory, grid, VALUE_STYLE)
                self._log_image(step, "policy/value_heatmap", image)

    def log_animation(self, step: int, policy: Any) -> None:
        """Log one episode of `policy` as a GIF, if the task can be rendered safely."""
        if can_animate(self._task):
            with self._log_errors("policy/episode"):
                self._log_image(step, "policy/episode", record_animation(policy, self._task))

    def _log_image(self, step: int, tag: str, encoded_image: bytes) -> None:
        self._logger.log_summary(step, create_image_summary(tag, encoded_image))

    @contextmanager
    def _log_errors(self, name: str) -> Iterator[None]:
        """Write an exception to the Text tab, because missing media must not fail a run."""
        try:
            yield
        except Exception as error:
            self._logger.log_event(encode_text_event(MEDIA_ERROR_TAG, {name: format_error(error)}))
