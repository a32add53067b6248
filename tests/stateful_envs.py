"""Environments with state outside their instance. Each must give the results of `PointEnv`."""

import atexit
import functools
import os
import random
import sqlite3
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

EXECUTOR = ThreadPoolExecutor(1)
DATABASE = sqlite3.connect(":memory:")


class PointEnv(gym.Env):
    """Move a point to 0."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-2, 2)
        self.n_steps = 0
        return np.float32([self.position]), {}

    def step(self, action):
        self.position = self.compute_position(float(action[0]))
        self.n_steps += 1
        return np.float32([self.position]), -abs(self.position), False, False, {}

    def compute_position(self, force):
        return self.position + force / 5


class ScratchFileEnv(PointEnv):
    """Passes its position through one file, and fails if two instances are ever open."""

    def __init__(self):
        self.lock = filelock.FileLock("solver.lock").acquire(blocking=False).lock
        self.descriptor = os.open("solver.dat", os.O_RDWR | os.O_CREAT)

    def compute_position(self, force):
        os.pwrite(self.descriptor, struct.pack("d", super().compute_position(force)), 0)
        return struct.unpack("d", os.pread(self.descriptor, 8, 0))[0]

    def __del__(self):
        self.lock.release()


class ThreadPoolEnv(PointEnv):
    def compute_position(self, force):
        return EXECUTOR.submit(super().compute_position, force).result(timeout=20)


class SqliteEnv(PointEnv):
    def compute_position(self, force):
        return DATABASE.execute("select ?", [super().compute_position(force)]).fetchone()[0]


@functools.cache
def open_step_logs():
    closed_at_exit, never_closed = (Path(name).open("a") for name in ("a.log", "b.log"))  # noqa: SIM115
    atexit.register(closed_at_exit.close)
    return closed_at_exit, never_closed


class BufferedLogEnv(PointEnv):
    """Logs each step to two buffered files and to an unbuffered one."""

    def compute_position(self, force):
        line = os.urandom(8).hex()
        with Path("expected.log").open("a") as unbuffered:
            for file in (*open_step_logs(), unbuffered):
                print(line, file=file)
        return super().compute_position(force)


class ConstructorLogEnv(PointEnv):
    def __init__(self):
        self.log = Path("env.log").open("w")  # noqa: SIM115

    def compute_position(self, force):
        print(force, file=self.log)
        return super().compute_position(force)

    def close(self):
        self.log.close()


class NoCudaEnv(PointEnv):
    def __init__(self):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == ""


class ClassCounterEnv(PointEnv):
    """Drifts by the number of episodes that all instances in the process have finished."""

    n_episodes = 0

    def compute_position(self, force):
        ClassCounterEnv.n_episodes += self.n_steps == 7
        return super().compute_position(force) + ClassCounterEnv.n_episodes // 8 / 50


class GlobalRngEnv(PointEnv):
    def compute_position(self, force):
        return super().compute_position(force) + random.gauss(0, 0.3)


class HugeBoundsEnv(PointEnv):
    def __init__(self, bound=1e10):
        self.action_space = Box(-bound, bound, (1,))


for env_class in (PointEnv, *PointEnv.__subclasses__()):
    gym.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=8)


class LongEpisodeEnv(PointEnv):
    """Has no registered limit, and gives its only reward on the last step."""

    def __init__(self, length=35_040):
        self.length = length

    def step(self, action):
        observation, *_ = super().step(action)
        terminated = self.n_steps == self.length
        return observation, 1000.0 * terminated, terminated, False, {}


gym.register("LongEpisodeEnv-v0", LongEpisodeEnv)
gym.register(
    "RepeatedActionEnv-v0",
    PointEnv,
    max_episode_steps=48,
    additional_wrappers=(gym.wrappers.RepeatAction.wrapper_spec(num_repeats=4),),
)
