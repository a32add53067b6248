"""Checking an environment for a few steps, so that an unusable one fails before training."""

import random
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from statistics import median
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from mountaincar_ppo.envs.file_redirection import import_env_for_evaluation
from mountaincar_ppo.envs.spaces import Spaces, get_spaces, scale_uniform_samples
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError, format_error
from mountaincar_ppo.numerics.arrays import require_finite
from wrappers.types import Env, ResetResult, StepResult, Wrapper

N_STEPS = 20
N_WRAPPER_EPISODES = 3  # A wrapper may modify only some episodes.
PACKAGE_EXTRAS = {"Box2D": "box2d", "MuJoCo": "mujoco"}


class EnvProperties(NamedTuple):
    """The result of `check_env`."""

    spaces: Spaces
    max_episode_steps: int | None  # as registered
    seconds_per_step: float  # used only to suggest flags
    has_out_of_bounds_observations: bool = False
    wrappers_modify_env: bool = False

    def format_warnings(self, env_id: str) -> list[str]:
        """Return the warnings to show before training."""
        warnings = []
        if self.has_out_of_bounds_observations:
            warnings.append(
                f"{env_id} returns observations outside its observation space."
                " They are not clipped."
            )
        if self.wrappers_modify_env:
            warnings.append(
                f"A wrapper modifies the state of {env_id}. Its runs are evaluated on the modified"
                " task, and ranked separately."
            )
        return warnings


class EnvChecker:
    """Caches `check_env` for the duration of one command.

    :param check: A substitute for `check_env`, such as one that runs it in another process.
    """

    def __init__(self, check: Callable[[Task], EnvProperties] | None = None) -> None:
        self._check = cache(check or check_env)

    def check(self, task: Task) -> EnvProperties:
        """Return the properties of the task's environment and wrappers."""
        return self._check(
            task._replace(step_penalty=0, max_episode_steps=None, includes_wrapper_rewards=True)
        )


def check_env(task: Task) -> EnvProperties:
    """Reset and step the environment, with one instance open at a time.

    :param task: The environment and its wrappers.
    :return: The spaces, the step time and the findings that need a warning.
    :raises InputError: If it is not registered, has unsupported spaces, or fails.
    """
    import_env_for_evaluation(task.env)
    try:
        with task.make_training_env() as env:
            observations, seconds_per_step = _take_random_steps(env)
            properties = EnvProperties(
                get_spaces(env), task.spec.max_episode_steps, seconds_per_step
            )
            space: Any = env.observation_space
        del env  # An environment without `close` releases its resources only now.
        if mujoco := sys.modules.get("mujoco"):  # It would repeat a warning for every instance.
            mujoco.set_mju_user_warning(_print_once)
        if not task.is_custom:
            return properties
        is_out_of_bounds = (observations < space.low) | (observations > space.high)
        return properties._replace(
            has_out_of_bounds_observations=bool(is_out_of_bounds.any()),
            wrappers_modify_env=bool(task.env_wrapper) and _do_wrappers_modify_env(task),
        )
    except Exception as error:
        raise InputError(f"{task.spec.id}: {_format_check_error(error)}") from error


def check_instances_are_independent(task: Task) -> None:
    """Reject an environment whose instances interfere within one process, for `n_envs` above 1."""
    with task.make_training_env() as env:
        expected, _ = _take_random_steps(env)
        if not np.array_equal(_take_random_steps(env)[0], expected):
            return  # The seed does not determine an episode, so no difference proves anything.
        try:
            with task.make_training_env() as second_env:
                second_env.reset(seed=1)
                actual, _ = _take_random_steps(env, after_step=partial(second_env.reset, seed=1))
            cause = None if np.array_equal(actual, expected) else "they share their state"
        except Exception as error:
            cause = f"the second failed with {format_error(error):.200}"
    if cause:
        raise InputError(f"{task.env} cannot have two instances open: {cause}. Use n_envs:1")


def _take_random_steps(env: Env, after_step: Callable[[], object] = tuple) -> tuple[Any, float]:
    """Return the observations under seeded random actions, and the median seconds per step."""
    spaces = get_spaces(env)
    low, high = spaces.action_low, spaces.action_high
    rng = np.random.default_rng(0)
    observations = [env.reset(seed=0)[0].copy()]
    rewards, durations = [], []
    for _ in range(N_STEPS):
        action = scale_uniform_samples(rng.random((1, *low.shape)), low, high)[0]
        start_time = time.perf_counter()
        observation, reward, terminated, truncated, _ = env.step(action)
        durations.append(time.perf_counter() - start_time)
        observations.append(observation.copy())
        rewards.append(float(reward))
        after_step()
        if terminated or truncated:
            observations.append(env.reset()[0].copy())
    require_finite(np.array(observations), "its observations")
    require_finite(np.array(rewards), "its rewards")
    return np.array(observations), median(durations)


class _RecordCalls(Wrapper):
    """Records each reset and step with its result.

    It seeds every generator before each call, so that a wrapper's random draws have no effect.
    """

    def __init__(self, env: Env, calls: list[tuple[str, Any, bytes]]) -> None:
        super().__init__(env)
        self._calls = calls

    def reset(self, *, seed: int | None = None, **_: Any) -> ResetResult:
        seed = len(self._calls) if seed is None else seed
        result: ResetResult = self._record_call("reset", seed, partial(self.env.reset, seed=seed))
        return result

    def step(self, action: Any) -> StepResult:
        result: StepResult = self._record_call(
            "step", np.array(action), partial(self.env.step, action)
        )
        return result

    def _record_call(self, name: str, argument: Any, call: Callable[[], Any]) -> Any:
        seed = len(self._calls)
        random.seed(seed)
        np.random.seed(seed)
        self.np_random = np.random.default_rng(seed)
        observation, *values, _ = result = call()
        flat_observation = np.asarray(gym.spaces.flatten(self.observation_space, observation))
        self._calls.append((name, argument, np.append(flat_observation, values).tobytes()))
        return result


def _do_wrappers_modify_env(task: Task) -> bool:
    """Return whether the calls that reach the environment give other results without wrappers."""
    calls: list[tuple[str, Any, bytes]] = []
    with task.make(inner_wrapper=partial(_RecordCalls, calls=calls)) as env:
        for seed in range(N_WRAPPER_EPISODES):
            env.reset(seed=seed)
            for _ in range(N_STEPS):
                _, _, terminated, truncated, _ = env.step(get_spaces(env).action_high)
                if terminated or truncated:
                    break
    del env
    unwrapped_results = _replay_calls(task, calls)
    if unwrapped_results == [result for _, _, result in calls]:
        return False
    return unwrapped_results == _replay_calls(task, calls)  # False for a stochastic environment.


def _replay_calls(task: Task, calls: Sequence[tuple[str, Any, bytes]]) -> list[bytes]:
    replayed: list[tuple[str, Any, bytes]] = []
    # An identity wrapper keeps the rest of the stack the same as with the custom ones.
    task = task._replace(env_wrapper=("gymnasium.Wrapper",))
    with task.make(inner_wrapper=partial(_RecordCalls, calls=replayed)) as env:
        for name, argument, _ in calls:
            if name == "reset":
                env.reset(seed=argument)
            else:
                env.step(argument)
    return [result for _, _, result in replayed]


@cache
def _print_once(warning: str) -> None:
    print(warning, file=sys.stderr)


def _format_check_error(error: Exception) -> str:
    if isinstance(error, gym.error.DependencyNotInstalled):
        for library, extra in PACKAGE_EXTRAS.items():
            if library in str(error):
                prerequisite = "install SWIG and a C++ compiler, then " if extra == "box2d" else ""
                return (
                    f'{prerequisite}run `pip install ".[{extra}]"` in the clone, or'
                    f' `pip install "gymnasium[{extra}]"`'
                )
    if isinstance(error, InputError | FloatingPointError):
        return str(error)
    return f"a reset and {N_STEPS} steps failed with {format_error(error):.300}"
