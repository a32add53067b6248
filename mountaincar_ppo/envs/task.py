"""The definition of a task, and the creation of its environments."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.values import HashableDict, format_value
from mountaincar_ppo.envs.adapters import CoerceEnvApi
from mountaincar_ppo.envs.custom_wrappers import (
    EvaluationWrappers,
    TrainingWrappers,
    reject_running_statistics,
)
from mountaincar_ppo.envs.global_rng import IsolateGlobalRng
from mountaincar_ppo.envs.observations import wrap_flatten_observation
from mountaincar_ppo.envs.registration import get_env_spec
from mountaincar_ppo.errors import TrainingError
from wrappers.stack import add_wrappers
from wrappers.types import Env, ResetResult, StepResult, Wrapper

# Evaluation fails after this many steps of one episode, if the task has no time limit.
MAX_UNLIMITED_EPISODE_STEPS = 1_000_000
SLOW_ENTRY_POINTS = ("gymnasium.envs.box2d.", "gymnasium.envs.mujoco.")

WrapperFactory = Callable[[Env], Env]


class Task(NamedTuple):
    """An environment with its step penalty, time limit and wrappers.

    It excludes `timeout_is_terminal` and `timeout_bonus`, which apply only in training.
    """

    env: str
    step_penalty: float
    max_episode_steps: int | None
    env_kwargs: Mapping[str, Any] = HashableDict()
    env_wrapper: tuple[Any, ...] = ()
    includes_wrapper_rewards: bool = True  # whether the shaped return includes their rewards

    @classmethod
    def from_config(cls, config: RunConfig) -> Task:
        """Return the task that a run trains on."""
        settings = config.settings
        return cls(
            config.env,
            settings.step_penalty,
            settings.max_episode_steps,
            settings.env_kwargs,
            settings.env_wrapper,
        )

    @classmethod
    def from_preset(cls, config: RunConfig) -> Task:
        """Return the task on which all variants of a preset are ranked.

        It excludes wrappers, which are a training method. It includes the run's `env_kwargs`,
        which define a different environment.
        """
        preset = config.preset_settings
        return cls(
            config.env, preset.step_penalty, preset.max_episode_steps, config.settings.env_kwargs
        )

    def with_evaluation_wrappers(self, wrappers: tuple[Any, ...]) -> Task:
        """Return the task with `wrappers` applied to observations and actions, but not rewards."""
        return self._replace(env_wrapper=wrappers, includes_wrapper_rewards=not wrappers)

    def describe(self) -> str:
        """Return the environment and its settings as a table title."""
        env = f"{self.env} {format_value(self.env_kwargs)}" if self.env_kwargs else self.env
        if self.env_wrapper:
            env += f" as changed by {format_value(self.env_wrapper)}"
        return ", ".join([env, *self.list_settings()])

    def list_settings(self) -> list[str]:
        """Return the step penalty and the time limit as text, where the task has them."""
        descriptions = []
        if self.step_penalty:
            descriptions.append(f"step penalty {self.step_penalty:g}")
        if self.max_episode_steps:
            descriptions.append(f"time limit {self.max_episode_steps}")
        return descriptions

    @property
    def time_limit(self) -> int | None:
        """The overridden or the registered `max_episode_steps`."""
        return self.max_episode_steps or self.spec.max_episode_steps

    @property
    def spec(self) -> EnvSpec:
        """The spec of the environment, whose module must be imported."""
        return get_env_spec(self.env)

    @property
    def is_builtin_env(self) -> bool:
        """Whether the environment comes with Gymnasium. This imports nothing."""
        return self._entry_point.startswith("gymnasium.envs.")

    @property
    def is_custom(self) -> bool:
        """Whether an instance runs the user's code, as its environment or as a wrapper."""
        return bool(self.env_wrapper) or not self.is_builtin_env

    @property
    def uses_spare_cores(self) -> bool:
        """Whether it is a built-in environment whose step is slower than a pipe transfer."""
        return not self.is_custom and self._entry_point.startswith(SLOW_ENTRY_POINTS)

    @property
    def is_replayable(self) -> bool:
        """Whether an episode can be replayed. BipedalWalker's physics state survives a reset."""
        return "BipedalWalker" not in self._entry_point

    @property
    def _entry_point(self) -> str:
        spec = gym.registry.get(self.env)
        return "" if spec is None or spec.additional_wrappers else str(spec.entry_point)

    def make(
        self, render_mode: str | None = None, inner_wrapper: WrapperFactory | None = None
    ) -> Env:
        """Create an instance for evaluation.

        :param render_mode: As for `gym.make`.
        :param inner_wrapper: A wrapper to apply just inside the custom ones.
        :return: The wrapped environment.
        """

        def wrap(env: Env) -> Env:
            if not self.time_limit:
                env = RequireEpisodeEnd(env)
            if inner_wrapper:
                env = inner_wrapper(env)
            if self.env_wrapper:
                env = EvaluationWrappers(env, self.env_wrapper, self.includes_wrapper_rewards)
            return env

        return self._create_env(wrap, render_mode)

    def make_training_env(
        self,
        output_directory: Path | None = None,
        timeout_is_terminal: bool = False,
        timeout_bonus: float = 0.0,
    ) -> Env:
        """Create an instance whose custom wrappers may change rewards and end episodes.

        :param output_directory: Replaces `{run}`. With None, the wrappers' files are discarded.
        :param timeout_is_terminal: Whether to report a truncation as a termination.
        :param timeout_bonus: The reward to add at a truncation.
        :return: The wrapped environment.
        """
        wrap: WrapperFactory | None = None
        if self.env_wrapper:
            wrap = partial(
                TrainingWrappers, class_specs=self.env_wrapper, output_directory=output_directory
            )
        return self._create_env(wrap, None, timeout_is_terminal, timeout_bonus)

    def _create_env(
        self,
        wrap: WrapperFactory | None,
        render_mode: str | None,
        timeout_is_terminal: bool = False,
        timeout_bonus: float = 0.0,
    ) -> Env:
        """Create the environment, apply the built-in wrappers and `wrap`, and flatten it."""

        def env_fn() -> Env:
            kwargs = deepcopy(dict(self.env_kwargs))
            if render_mode:
                kwargs["render_mode"] = render_mode
            env = gym.make(self.spec, self.max_episode_steps, disable_env_checker=True, **kwargs)
            with ExitStack() as cleanup:
                cleanup.callback(env.close)
                env = self._adapt_env(env)
                env = add_wrappers(env, self.step_penalty, timeout_is_terminal, timeout_bonus)
                if wrap:
                    env = wrap(env)
                env = wrap_flatten_observation(env)
                cleanup.pop_all()
            return env

        return IsolateGlobalRng(env_fn) if self.is_custom else env_fn()

    def _adapt_env(self, env: Env) -> Env:
        """Remove `OrderEnforcing`, which costs time, and validate what a custom env returns."""
        if type(env) is gym.wrappers.TimeLimit:  # It must receive results that are already valid.
            env.env = self._adapt_env(env.env)
            return env
        if isinstance(env, gym.wrappers.OrderEnforcing):
            env = env.env
        if not self.is_custom:
            return env
        reject_running_statistics(env, "the environment")
        return CoerceEnvApi(env, cast_to_float=bool(self.env_wrapper))


class RequireEpisodeEnd(Wrapper):
    """Raises `TrainingError` where an episode without a time limit does not end."""

    _n_steps = 0

    def reset(self, **kwargs: Any) -> ResetResult:
        """Reset the environment and the step count."""
        self._n_steps = 0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> StepResult:
        """Step the environment, unless the episode has reached the limit."""
        self._n_steps += 1
        if self._n_steps > MAX_UNLIMITED_EPISODE_STEPS:
            raise TrainingError(
                f"an evaluation episode did not end within {MAX_UNLIMITED_EPISODE_STEPS:,} steps."
                " Register a time limit, or set one with --hyperparams max_episode_steps:N"
                " (evaluate.py accepts that for a trained model)"
            )
        return self.env.step(action)
