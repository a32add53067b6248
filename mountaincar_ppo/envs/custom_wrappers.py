"""The wrappers of the `env_wrapper` setting, in training and in evaluation.

In training, they may change rewards and end episodes. In evaluation, they only transform
observations and actions: the task starts each episode from its seed, and only the task ends it.
Otherwise a wrapper that truncates a bad episode would raise its policy's return.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from mountaincar_ppo.envs.adapters import CoerceEnvApi
from mountaincar_ppo.envs.file_redirection import RedirectFileWrites
from mountaincar_ppo.envs.import_utils import create_instance, iter_class_specs
from mountaincar_ppo.envs.spaces import find_space_error
from mountaincar_ppo.errors import InputError
from wrappers import TOTALS, ShapedReturn
from wrappers.types import Env, ResetResult, StepResult, Wrapper

MAX_IDLE_STEPS = 1000  # consecutive evaluation steps that do not reach the environment


def apply_wrappers(env: Env, class_specs: Sequence[Any], output_directory: Path) -> Env:
    """Apply the wrappers to `env`, innermost first.

    :param env: The environment to wrap.
    :param class_specs: Entries of the `env_wrapper` setting.
    :param output_directory: Replaces `{run}` in their arguments.
    :return: The outermost wrapper.
    :raises InputError: If a wrapper cannot be created or is unsupported.
    """
    incompatible_wrapper = None
    for name, kwargs in iter_class_specs(class_specs, output_directory):
        had_valid_spaces = not find_space_error(env)
        env = create_instance(name, kwargs, env, expected_type=gym.Env)
        reject_running_statistics(env, name)
        if had_valid_spaces and find_space_error(env):
            incompatible_wrapper = name
    # A later wrapper may restore valid spaces, as a feature extractor does after rendering images.
    if incompatible_wrapper and (space_error := find_space_error(env)):
        raise InputError(f"the wrapper {incompatible_wrapper} gives it {space_error}")
    return env


def apply_wrappers_without_output(env: Env, class_specs: Sequence[Any]) -> Env:
    """Apply the wrappers, and discard the files that they write."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Overwriting existing videos")
        wrapped_env = RedirectFileWrites(
            env, lambda inner_env, directory: apply_wrappers(inner_env, class_specs, directory)
        )
    for wrapper in iter_wrappers(wrapped_env, stop_at=env):
        if isinstance(wrapper, gym.wrappers.RecordVideo):  # It writes through a subprocess.
            wrapper.episode_trigger = wrapper.step_trigger = None
    return wrapped_env


def reject_running_statistics(env: Env, source_name: str) -> None:
    """Raise `InputError`, naming `source_name`, if `env` has an active `NormalizeObservation`.

    Its statistics are not saved with the model, so evaluation would scale observations differently.
    """
    for wrapper in iter_wrappers(env):
        if isinstance(wrapper, gym.wrappers.NormalizeObservation) and wrapper.update_running_mean:
            raise InputError(
                f"{source_name} uses NormalizeObservation, whose statistics are not saved with the"
                " model; use normalize:obs instead"
            )


def iter_wrappers(env: Env, stop_at: Env | None = None) -> Iterator[Wrapper]:
    """Yield the wrappers of `env`, outermost first, excluding `stop_at` and those inside it."""
    while isinstance(env, gym.Wrapper) and env is not stop_at:
        yield env
        env = env.env


def _merge_wrapper_success(totals: dict[str, Any], info: dict[str, Any]) -> dict[str, Any]:
    """Return `totals` with a wrapper's `is_success`, unless the task itself defines success."""
    if totals["success"] is None and info.get("is_success") is not None:
        return totals | {"success": bool(info["is_success"])}
    return totals


class TrainingWrappers(Wrapper):
    """Applies custom wrappers, and reports the totals of each episode.

    The totals are computed here because a wrapper may discard `info` or end an episode early.

    :param env: The environment with the built-in wrappers.
    :param class_specs: Entries of the `env_wrapper` setting.
    :param output_directory: Replaces `{run}`. With None, the wrappers' files are discarded.
    """

    def __init__(self, env: Env, class_specs: Sequence[Any], output_directory: Path | None) -> None:
        # A wrapper that resets `env` during a training episode splits that into segments.
        self._finished_segments: list[dict[str, Any]] = []
        self._get_current_segment = env.get_wrapper_attr("raw_totals_so_far")
        env = _RecordTotalsOnReset(env, self._finished_segments)
        if output_directory:
            env = apply_wrappers(env, class_specs, output_directory)
        else:
            env = apply_wrappers_without_output(env, class_specs)
        super().__init__(ShapedReturn(CoerceEnvApi(env)))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> ResetResult:
        """Reset the environment, and discard the segments of the previous episode."""
        result = self.env.reset(seed=seed, options=options)
        self._finished_segments.clear()
        return result

    def step(self, action: Any) -> StepResult:
        """Step the environment, and add the raw totals to the `info` of an episode's last step."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info[TOTALS] |= _merge_wrapper_success(self._sum_segments(), info)
        return observation, reward, terminated, truncated, info

    def _sum_segments(self) -> dict[str, Any]:
        segments = [*self._finished_segments, self._get_current_segment()]
        segments = [segment for segment in segments if segment["length"]] or segments
        return {
            "raw_return": sum(segment["raw_return"] for segment in segments),
            "length": sum(segment["length"] for segment in segments),
            "success": segments[-1]["success"],
        }


class _RecordTotalsOnReset(Wrapper):
    """Appends the raw totals to `segments` before a reset clears them."""

    def __init__(self, env: Env, segments: list[dict[str, Any]]) -> None:
        super().__init__(env)
        self._segments = segments

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> ResetResult:
        self._segments.append(self.env.get_wrapper_attr("raw_totals_so_far")())
        return self.env.reset(seed=seed, options=options)


@dataclass
class _EpisodeState:
    """The state that `EvaluationWrappers` and `_SingleEpisode` share."""

    seed: int | None = None
    has_started: bool = False
    observation: Any = None
    terminated: bool = False
    truncated: bool = False
    totals: dict[str, Any] | None = None  # set when the task ends the episode
    last_info: dict[str, Any] = field(default_factory=dict)
    n_idle_steps: int = 0  # outer steps since the last step of the environment


class EvaluationWrappers(Wrapper):
    """Applies custom wrappers, but lets only the task start and end an episode.

    :param env: The environment with the built-in wrappers.
    :param class_specs: Entries of the `env_wrapper` setting.
    :param includes_wrapper_rewards: Whether the shaped return sums the wrappers' rewards instead
        of the task's.
    """

    def __init__(
        self, env: Env, class_specs: Sequence[Any], includes_wrapper_rewards: bool
    ) -> None:
        self._episode = _EpisodeState()
        self._includes_wrapper_rewards = includes_wrapper_rewards
        self._wrapper_return = 0.0
        inner_env = _SingleEpisode(env, self._episode)
        env = apply_wrappers_without_output(inner_env, class_specs)
        # Every wrapper gets the task's flags: a `Monitor` raises on a step after any episode end.
        for wrapper in iter_wrappers(env, stop_at=inner_env):
            vars(wrapper)["step"] = partial(self._step_with_task_flags, wrapper.step)
        super().__init__(CoerceEnvApi(env))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> ResetResult:
        """Start an episode from `seed`, whatever arguments the wrappers pass on."""
        self._wrapper_return = 0.0
        self._episode.seed = seed
        self._episode.has_started = False
        result = self.env.reset(seed=seed, options=options)
        self._episode.has_started = True
        return result

    def step(self, action: Any) -> StepResult:
        """Step the wrappers, and report the task's totals when its episode ends."""
        episode = self._episode
        episode.n_idle_steps += 1
        if episode.n_idle_steps > MAX_IDLE_STEPS:
            raise InputError(
                f"a wrapper in env_wrapper did not call env.step for {MAX_IDLE_STEPS} consecutive"
                " steps, so the evaluation episode cannot end"
            )
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._wrapper_return += float(reward)
        if episode.totals:
            info[TOTALS] = dict(_merge_wrapper_success(episode.totals, info))
            if self._includes_wrapper_rewards:
                info[TOTALS]["shaped_return"] = self._wrapper_return
        return observation, reward, terminated, truncated, info

    def _step_with_task_flags(self, step: Callable[[Any], Any], action: Any) -> Any:
        """Call `step`, and replace its `terminated` and `truncated` with those of the task."""
        match result := step(action):
            case [observation, reward, _, _, info]:
                return observation, reward, self._episode.terminated, self._episode.truncated, info
        return result  # `CoerceEnvApi` rejects it.


class _SingleEpisode(Wrapper):
    """Ignores the outer wrappers' resets during an episode, and their steps after its end."""

    def __init__(self, env: Env, episode: _EpisodeState) -> None:
        super().__init__(env)
        self._episode = episode

    def reset(self, **_: Any) -> ResetResult:
        episode = self._episode
        if episode.has_started:
            return episode.observation, {}
        episode.terminated = episode.truncated = False
        episode.totals = None
        episode.observation, info = self.env.reset(seed=episode.seed)
        episode.seed = None  # A wrapper that resets twice expects a different initial state.
        return episode.observation, info

    def step(self, action: Any) -> StepResult:
        episode = self._episode
        if episode.totals:
            info = dict(episode.last_info)
            return episode.observation, 0.0, episode.terminated, episode.truncated, info
        result = self.env.step(action)
        episode.observation, _, episode.terminated, episode.truncated, info = result
        episode.n_idle_steps = 0
        if episode.terminated or episode.truncated:
            episode.totals = dict(info[TOTALS])
            episode.last_info = dict(info)
        return result
