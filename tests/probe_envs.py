"""Tiny environments with known answers. Use them as `tests.probe_envs:Name-v0`."""

import os
import signal

import gymnasium as gym
import numpy as np


class ConstantRewardEnv(gym.Env):
    """Observes 1 after a reset and 2 after a step. Every reward is 1, and it never terminates."""

    observation_space = gym.spaces.Box(-5, 5, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.full(1, 2, np.float32), 1.0, False, False, {}


class OneStepEnv(ConstantRewardEnv):
    def step(self, action):
        return np.full(1, 2, np.float32), 1.0, True, False, {}


class MatchEnv(ConstantRewardEnv):
    """One step. The best action is half the observation, in two dimensions."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.state, {}

    def step(self, action):
        error = float(np.sum((action - self.state / 2) ** 2))
        return self.state, -error, True, False, {"is_success": error < 0.05}


class FailingEnv(ConstantRewardEnv):
    """Fails on its 100th step if it was seeded with 1."""

    def __init__(self, failure_mode):
        self.failure_mode = failure_mode
        self.n_steps = 0
        self.should_fail = False

    def reset(self, *, seed=None, options=None):
        self.should_fail |= seed == 1
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward = np.ones(1, np.float32), 1.0
        self.n_steps += 1
        if self.should_fail and self.n_steps == 100:
            match self.failure_mode:
                case "Raises":
                    raise RuntimeError("injected step failure")
                case "Dies":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "NanReward":
                    reward = np.nan
                case "NanObservation":
                    observation[0] = np.nan
        return observation, reward, False, False, {}


gym.register("Endless-v0", ConstantRewardEnv)
gym.register("OneStep-v0", OneStepEnv)
gym.register("Match-v0", MatchEnv)
for failure_mode in ("Raises", "Dies", "NanReward", "NanObservation"):
    gym.register(
        f"{failure_mode}-v0",
        FailingEnv,
        max_episode_steps=10,
        kwargs={"failure_mode": failure_mode},
    )
