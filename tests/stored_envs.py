"""The environment that the runs in fixtures/format_4_* name. Its import path must not change."""

import os

import gymnasium as gym
import numpy as np


class PricedEnv(gym.Env):
    """Move a point to 0. The variable `TEST_PRICE` scales the reward."""

    observation_space = gym.spaces.Box(-9, 9, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-2, 2)
        return np.float32([self.position]), {}

    def step(self, action):
        self.position += float(action[0]) / 4
        reward = -float(os.environ.get("TEST_PRICE", 1)) * abs(self.position)
        return np.float32([self.position]), reward, False, False, {}


gym.register("Priced-v0", PricedEnv, max_episode_steps=4)
