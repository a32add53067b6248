"""Stable-Baselines3 with standard usage. A wrapper and the rollout buffer inject the bugs."""

import sys
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

BUGS = sys.argv[1:]


class TruncationAsTermination(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, False, info


class FaultyRolloutBuffer(RolloutBuffer):
    def compute_returns_and_advantage(self, last_values: Any, dones: Any) -> None:
        self.rewards = np.roll(self.rewards, "late_rewards" in BUGS, axis=0)
        self.episode_starts *= "leak" not in BUGS
        super().compute_returns_and_advantage(last_values, dones)
        self.advantages *= -1 if "wrong_sign" in BUGS else 1
        self.actions = self.actions.clip(-1, 1) if "clipped_action" in BUGS else self.actions


if __name__ == "__main__":
    envs = make_vec_env(
        "MountainCarContinuous-v0",
        n_envs=4,
        env_kwargs={"max_episode_steps": 300},
        wrapper_class=TruncationAsTermination if "timeout" in BUGS else None,
        vec_env_cls=SubprocVecEnv,
    )
    buffer_class = FaultyRolloutBuffer if BUGS else None
    hyperparameters: Any = {
        "n_steps": 256,
        "batch_size": 256,
        "n_epochs": 5,
        "rollout_buffer_class": buffer_class,
    }
    PPO("MlpPolicy", VecNormalize(envs), **hyperparameters).learn(100_000)
