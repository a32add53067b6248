"""The interfaces between a trainer and the run recorder."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.numerics.arrays import Array, Arrays
from wrappers import EpisodeReplay


class TrainingCallback(Protocol):
    """The receiver of a trainer's events."""

    def on_episode_end(self, step: int, totals: Mapping[str, Any], /) -> None:
        """Receive the totals of an episode that ended at `step`."""

    def on_update_end(self, step: int, metrics: dict[str, float], /) -> None:
        """Receive the `train/*` metrics of the update at `step`."""

    def on_rollout_collected(self, actions: Array, advantages: Array, /) -> None:
        """Receive an on-policy rollout's samples, which stay valid until `on_update_end`."""
        return

    def on_summary(self, step: int, summary: Any, /) -> None:
        """Receive a TensorBoard `Summary` that a custom callback recorded."""
        return


class Trainer(Protocol):
    """The interface that `RunRecorder` requires of a training algorithm."""

    def learn(self, callback: TrainingCallback) -> int:
        """Train until `n_timesteps` or until a callback stops training. Return the step count."""

    def get_parameters(self) -> Arrays:
        """Return the weights and normalization statistics, in the format of `NumpyPolicy`."""

    def has_finite_parameters(self) -> bool:
        """Return whether every weight is finite. This is called after each update."""

    def set_parameters(self, model: Arrays) -> None:
        """Load another run's weights and normalization statistics, before `learn`."""

    def get_observations(self) -> Array:
        """Return the latest unnormalized observation of each sub-environment."""

    def get_state(self) -> Arrays:
        """Return the state that an exact resume requires. Call it directly after an update."""

    def restore_state(self, state: Arrays, observations: Array) -> None:
        """Restore the results of `get_state` and `get_observations`."""

    def export_files(self) -> dict[str, bytes]:
        """Return the final model in the trainer's native format, by file name."""


TrainerClass = Callable[[RunConfig, list[EpisodeReplay]], Trainer]
