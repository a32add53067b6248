"""Environments that violate Gymnasium's conventions. Each differs from `SliderEnv` in one way."""

import ctypes
import multiprocessing
import os
import random
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box


class SliderEnv(gym.Env):
    """Starts at an integer position from −3 to 3. The reward is −|position|."""

    observation_space = Box(-9, 9, (2,))
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.get_initial_position()
        return self.get_observation(), {}

    def step(self, action):
        self.position = self.position + float(action[0]) / 4
        return self.get_observation(), self.compute_reward(), False, False, self.get_info()

    def get_initial_position(self):
        return int(self.np_random.integers(-3, 4))

    def get_observation(self):
        return np.array([self.position, 1], np.float32)

    def compute_reward(self):
        return -abs(self.position)

    def get_info(self):
        return {}


class ListObservationEnv(SliderEnv):
    """Its first observation is a list of integers."""

    def get_observation(self):
        return [self.position, 1]


class ReusedBufferEnv(SliderEnv):
    def __init__(self):
        self.buffer = np.empty(2, np.float32)
        self.reused_info = {"episode": "custom", "totals": 7}

    def get_observation(self):
        self.buffer[:] = self.position, 1
        return self.buffer

    def get_info(self):
        return self.reused_info


class ArrayRewardEnv(SliderEnv):
    def compute_reward(self):
        return np.array([[super().compute_reward()]])


class MutatesActionEnv(SliderEnv):
    def step(self, action):
        result = super().step(action)
        action *= 0
        return result


class IgnoresSeedEnv(SliderEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class PrintingEnv(SliderEnv):
    def get_info(self):
        print("from Python")
        ctypes.CDLL(None).puts(b"from C")
        return {}


class SharedStateEnv(SliderEnv):
    """All instances share one position."""

    def __setattr__(self, name, value):
        if name == "position":
            setattr(SharedStateEnv, name, value)
        else:
            super().__setattr__(name, value)


class SingleInstanceEnv(SliderEnv):
    """At most `max_instances` instances may be open, over all processes."""

    max_instances = 1

    def __init__(self):
        directory = Path(os.environ["INSTANCE_DIRECTORY"])
        self.instance_file = directory / f"{os.getpid()}-{id(self)}"
        if len(list(directory.iterdir())) >= self.max_instances:
            raise ConnectionRefusedError("too many connections")
        self.instance_file.touch()

    def close(self):
        self.instance_file.unlink(missing_ok=True)


class ThreeInstanceEnv(SingleInstanceEnv):
    max_instances = 3


class MovableEnv(SliderEnv):
    def move_to(self, position):
        self.position = position

    def get_info(self):
        return {"step_info": 1}


class SharedConnectionEnv(SliderEnv):
    def __init__(self):
        SharedConnectionEnv.connected = True

    def compute_reward(self):
        assert SharedConnectionEnv.connected
        return super().compute_reward()

    def close(self):
        SharedConnectionEnv.connected = False


class GlobalRngEnv(SliderEnv):
    """Draws from both global generators: in the constructor, `reset` and `step`."""

    def __init__(self):
        self.slope = np.random.uniform(-0.1, 0.1)

    def get_initial_position(self):
        return random.uniform(-2, 2) + np.random.randn()

    def compute_reward(self):
        self.position += self.slope + 0.05 * (np.random.randn() + random.gauss(0, 1))
        return super().compute_reward()


class ResetCounterEnv(SliderEnv):
    """The initial position increases with env_class reset."""

    n_resets = 0

    def get_initial_position(self):
        self.n_resets += 1
        return self.n_resets / 100


class CurriculumEnv(SliderEnv):
    """The initial position increases once an instance has run 30 episodes."""

    n_resets = 0

    def get_initial_position(self):
        self.n_resets += 1
        return 800 if self.n_resets > 30 else 0


class LateDriftEnv(SliderEnv):
    """Its dynamics change after 50 steps, which the 20-step check does not reach."""

    n_steps = 0

    def compute_reward(self):
        self.n_steps += 1
        self.position += 0.1 * (self.n_steps > 50)
        return super().compute_reward()


class ThermostatEnv(SliderEnv):
    """The optimal action is 20. Its float64 bounds would round outward in float32."""

    action_space = Box(np.array([10.7, 0.0]), np.array([40.2, 0.1]), dtype=np.float64)

    def step(self, action):
        assert action.dtype == np.float64
        assert self.action_space.contains(action)
        return self.get_observation(), -abs(action[0] - 20) / 10, False, False, {}


class IntegerObservationEnv(SliderEnv):
    observation_space = Box(-9, 9, (2,), np.int8)

    def get_observation(self):
        return np.array([round(self.position), 1])


class OutOfBoundsEnv(SliderEnv):
    observation_space = Box(0, 0.5, (2,))


class WrongDtypeEnv(SliderEnv):
    observation_space = IntegerObservationEnv.observation_space


class WrongShapeEnv(SliderEnv):
    def get_observation(self):
        return np.zeros(3)


class VectorRewardEnv(SliderEnv):
    def compute_reward(self):
        return [1, 2]


class OldStepApiEnv(SliderEnv):
    def step(self, action):
        return self.get_observation(), 0.0, False, {}


class OldResetResultEnv(SliderEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset()[0]


class OldResetSignatureEnv(SliderEnv):
    def reset(self):
        return np.zeros(2)


class DictObservationEnv(SliderEnv):
    observation_space = gym.spaces.Dict({"view": SliderEnv.observation_space})

    def get_observation(self):
        return {"view": super().get_observation()}


class CorridorEnv(SliderEnv):
    """Moves between five cells. Its observations order their keys differently from their space."""

    observation_space = gym.spaces.Dict(
        {"time": Box(0, np.inf, (1,)), "cell": gym.spaces.Discrete(5)}
    )
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.cell = self.time = 0
        return {"time": [self.time], "cell": self.cell}, {}

    def step(self, action):
        self.cell = np.clip(self.cell + {0: -1, 1: 0, 2: 1}[action], 0, 4)
        self.time += 1
        return {"time": [self.time], "cell": self.cell}, -abs(self.cell - 2), False, False, {}


class SubprocessEnv(SliderEnv):
    """Its simulator runs in a separate session, so signals to a process group miss it."""

    simulator = None

    def compute_reward(self):
        self.simulator = self.simulator or subprocess.Popen(["sleep", "99"], start_new_session=True)
        return super().compute_reward()

    def close(self):
        if self.simulator:
            self.simulator.kill()
            self.simulator.wait()


class UnclosedSubprocessEnv(SliderEnv):
    """Starts a simulator that `close` leaves running, and records its pid in `pid_directory`."""

    def __init__(self, pid_directory=None):
        self.pid_directory = pid_directory
        self.n_steps = 0

    def compute_reward(self):
        self.n_steps += 1
        if self.pid_directory and self.n_steps == 100:  # after the 20-step check
            self.simulator = subprocess.Popen(["sleep", "99"], start_new_session=True)
            Path(self.pid_directory, str(self.simulator.pid)).touch()
        return super().compute_reward()


class OrphanProcessEnv(SliderEnv):
    """Exits the process during training, leaving a child that holds every pipe open."""

    n_steps = 0

    def compute_reward(self):
        self.n_steps += 1
        if self.n_steps == 100 and multiprocessing.parent_process():
            multiprocessing.get_context("fork").Process(target=time.sleep, args=(999,)).start()
            os._exit(3)
        return super().compute_reward()


class FailsInSubprocessEnv(SliderEnv):
    """Fails in every process except the one that the variable MAIN_PID names."""

    def __init__(self, failure_mode="raise"):
        self.failure_mode = failure_mode

    def compute_reward(self):
        if int(os.environ.get("MAIN_PID", os.getpid())) != os.getpid():
            if self.failure_mode == "crash":
                os._exit(7)
            raise RuntimeError("the solver did not converge")
        return super().compute_reward()

    def get_info(self):
        return {"cannot be pickled": lambda: None}


class SlowStepEnv(SliderEnv):
    """Keeps one file for env_class process that steps it, until it is closed."""

    def compute_reward(self):
        time.sleep(0.002)
        Path(os.environ["INSTANCE_DIRECTORY"], str(os.getpid())).touch()
        return super().compute_reward()

    def close(self):
        Path(os.environ["INSTANCE_DIRECTORY"], str(os.getpid())).unlink(missing_ok=True)


class InfoMetricsEnv(SliderEnv):
    """Reports half its step count in `info`, under a key that looks like a spreadsheet formula."""

    def reset(self, *, seed=None, options=None):
        self.n_steps = 0
        return super().reset(seed=seed)

    def get_info(self):
        self.n_steps += 1
        metrics = {"=cost, €": np.float32(self.n_steps / 2), "success": True}
        metrics |= {"length": 30, "info_length": 40}
        return metrics | {"mode": "heat", "not_finite": np.nan}


for env_class in [SliderEnv, ThreeInstanceEnv, *SliderEnv.__subclasses__()]:
    gym.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=12)
