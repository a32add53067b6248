"""A callback that runs after each policy update, for which SB3 has no hook."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray
from stable_baselines3.common.callbacks import BaseCallback


class AfterUpdateCallback(BaseCallback):
    """Call `on_update(step, metrics)` after every update, with SB3's `train/*` metrics.

    SB3 itself logs those one rollout late, and never for the last update.

    :param on_update: Called with `num_timesteps` and the metrics by tag.
    :param on_rollout: Called before each on-policy update, with the rollout's actions and
        advantages. SB3 has already cleared its buffer when `on_update` is called.
    """

    def __init__(
        self,
        on_update: Callable[[int, dict[str, float]], None],
        on_rollout: Callable[[NDArray[Any], NDArray[Any]], None] | None = None,
    ) -> None:
        super().__init__()
        self.on_update = on_update
        self.on_rollout = on_rollout
        self._rollout_finished = False

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self._rollout_finished = True
        if self.on_rollout and (buffer := self.locals.get("rollout_buffer")):
            self.on_rollout(buffer.actions, buffer.advantages)

    def _on_rollout_start(self) -> None:
        self._report_update()

    def _on_training_end(self) -> None:
        self._report_update()

    def _report_update(self) -> None:
        # Both hooks also run without a preceding update: at the start, and after an early stop.
        if self._rollout_finished:
            self._rollout_finished = False
            metrics = {
                tag: float(value)
                for tag, value in self.logger.name_to_value.items()
                if tag.startswith("train/")
                and "tensorboard" not in self.logger.name_to_excluded[tag]
            }
            self.on_update(self.model.num_timesteps, metrics)
