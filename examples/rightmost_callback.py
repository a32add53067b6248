"""A callback that logs the car's maximum position, which improves long before the return does.

python train.py --hyperparams callback:examples.rightmost_callback.Rightmost
"""

import math

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback


class Rightmost(BaseCallback):
    """Logs the maximum position in each rollout as `car/rightmost`. The goal is at 0.45."""

    def _on_rollout_start(self) -> None:
        self.max_position = -math.inf

    def _on_step(self) -> bool:
        normalizer = self.model.get_vec_normalize_env()
        observations = normalizer.get_original_obs() if normalizer else self.locals["new_obs"]
        self.max_position = max(self.max_position, np.asarray(observations)[:, 0].max())
        return True  # False stops training.

    def _on_rollout_end(self) -> None:
        self.logger.record("car/rightmost", self.max_position)
