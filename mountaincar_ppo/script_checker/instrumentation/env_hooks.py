"""Patch Gymnasium to hook `step`, `reset` and `close` of each unwrapped environment it creates."""

import math
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import parse_env_id
from stable_baselines3.common import vec_env

from mountaincar_ppo.envs.policy_evaluation import Episode
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.script_checker.instrumentation import gym_compat, vector_envs
from mountaincar_ppo.script_checker.instrumentation.notebook import SkipCell
from mountaincar_ppo.script_checker.instrumentation.session import Session, get_call_stack
from mountaincar_ppo.script_checker.probe_envs import (
    CreditAssignmentProbe,
    ImpulseRewardProbe,
    ProbeObservation,
    ProbeSpec,
    RealEnvSpec,
    TruncationProbe,
)
from mountaincar_ppo.script_checker.trace import (
    NEW_API,
    STOCHASTICITY_TEST_STEPS,
    CallSite,
    RequestedEnv,
    ScriptEpisode,
)
from wrappers.stack import MOUNTAIN_CAR
from wrappers.step_penalty import shaped_return
from wrappers.types import ResetResult, StepResult

HOOKED_ATTRIBUTES = ("step", "reset", "close", "__reduce_ex__")
_ACTIVE_SESSION: list[Session] = []  # for `_restore_env`, whose arguments must be picklable
_ORIGINAL_MAKE, _ORIGINAL_MAKE_VEC = gym.make, gym.make_vec


def _step_other_env(session: Session, original_step: Callable[[Any], Any], action: Any) -> Any:
    """Step an environment other than the one being checked."""
    if session.trace.n_steps:  # Training on the checked environment has finished.
        session.exit_process(is_script_done=True)
    if session.is_notebook:
        raise SkipCell
    session.send_heartbeat()
    return original_step(action)


class EnvHook(ABC):
    """Tracks episodes. One ends at `reset`, since a wrapper or the script may truncate it."""

    def __init__(self, env: Any, session: Session) -> None:
        self.env = env
        self.session = session
        self.original_step, self.original_reset = env.step, env.reset
        self._original_close = env.close
        env.step, env.reset, env.close = self.step, self.reset, self.close
        self._make_stack = get_call_stack()
        self._episode: ScriptEpisode | None = None
        self._rng_states: set[object] = set()
        # Call stacks and RNG states distinguish training from evaluation, but are slow to read.
        # `CreditAssignmentProbe` has thousands of episodes, and does not need the distinction.
        self._classify_episodes = not isinstance(session.config.probe, CreditAssignmentProbe)

    def reset(self, *, seed: int | None = None, options: Any = None) -> ResetResult:
        self._finish_episode()
        self.session.env_thread = threading.current_thread()
        if seed is not None:
            seed = self.session.seeds.map_seed(seed)
        return self.handle_reset(seed, options)

    def step(self, action: Any) -> StepResult:
        episode = self._episode or self._start_episode()
        episode.length += 1
        if self._classify_episodes and episode.length <= STOCHASTICITY_TEST_STEPS:
            self._rng_states.add(self.session.seeds.get_rng_state())
            episode.is_stochastic = len(self._rng_states) == STOCHASTICITY_TEST_STEPS
        self.session.on_env_step()
        return self.handle_step(action, episode)

    def close(self) -> None:
        self._finish_episode()
        self._original_close()

    @abstractmethod
    def handle_reset(self, seed: int | None, options: Any) -> ResetResult: ...

    @abstractmethod
    def handle_step(self, action: Any, episode: ScriptEpisode) -> StepResult: ...

    def _start_episode(self) -> ScriptEpisode:
        trace = self.session.trace
        site = CallSite(self._make_stack, get_call_stack() if self._classify_episodes else ())
        self._episode = ScriptEpisode(site, trace.n_steps, id(self))
        trace.episodes.append(self._episode)
        self._rng_states.clear()
        return self._episode

    def _finish_episode(self) -> None:
        if self._episode:
            self._episode.is_done = True
            trace = self.session.trace
            if not trace.normalizes_observations:
                size = self.env.observation_space.low.size
                trace.normalizes_observations = self.session.normalizers.has_statistics(size)
            self._episode = None


class ProbeEnvHook(EnvHook):
    """Replaces the environment's dynamics with those of `probe`."""

    def __init__(self, env: Any, session: Session, probe: ProbeSpec) -> None:
        super().__init__(env, session)
        self._probe = probe
        self._dynamics = probe.create_dynamics(session.seeds.map_seed())
        self._observation_scale = _get_center_and_half_range(env.observation_space)
        self._is_discrete = isinstance(env.action_space, gym.spaces.Discrete)
        if not self._is_discrete:
            self._action_scale = _get_center_and_half_range(env.action_space)
        self.original_reset(seed=0)  # The script may read the environment's state attributes.

    def handle_reset(self, seed: int | None, options: Any) -> ResetResult:
        self.session.normalizers.restore_statistics()
        return self._unscale_observation(self._dynamics.reset()), {}

    def handle_step(self, action: Any, episode: ScriptEpisode) -> StepResult:
        trace = self.session.trace
        if self._is_discrete:
            action, expected_action = self._scale_discrete_action(action)
        else:
            action = expected_action = self._scale_continuous_action(action)
        episode.step_indices.append(trace.n_steps)
        step = self._dynamics.step(action, episode)
        episode.was_terminated = step.terminated
        trace.n_steps += 1
        if isinstance(self._probe, ImpulseRewardProbe) and step.reward:
            trace.impulse_step = trace.n_steps
        trace.actions.append(action)
        trace.expected_actions.append(expected_action)
        trace.cues.append(step.cue)
        if isinstance(self._probe, TruncationProbe) and self._probe.is_final_step(episode):
            self.session.normalizers.save_statistics(self._observation_scale[0].size)
        observation = self._unscale_observation(step.observation)
        return observation, step.reward, step.terminated, step.truncated, {}

    def _scale_continuous_action(self, action: Any) -> float:
        """Return the mean of the components, each scaled and clipped to [-1, 1]."""
        center, half_range = self._action_scale
        raw_action = np.ravel(action)
        scaled_action = ((raw_action - center) / half_range).tolist()
        if not math.isfinite(sum(scaled_action)):
            raise FloatingPointError(f"action must be finite, got {action}")
        self.session.trace.action_magnitudes.append(max(map(abs, scaled_action)))
        if self.session.config.record_updates:
            self.session.raw_actions += raw_action.tolist()
            self.session.scaled_actions += scaled_action
        return fmean([min(max(component, -1), 1) for component in scaled_action])

    def _scale_discrete_action(self, action: Any) -> tuple[float, float]:
        """Return the action and its expectation, with indices spaced evenly over [-1, 1]."""
        space = self.env.action_space
        index = int(np.ravel(action)[0] - space.start)
        if not 0 <= index < space.n:
            raise ValueError(f"action must be in {space}, got {action}")
        spacing = 2 / max(1, int(space.n) - 1)
        mean_index = float(index)
        if probabilities := self.session.probabilities.pop_probabilities(index, space.n):
            mean_index = sum(value * weight for value, weight in enumerate(probabilities))
        else:
            self.session.trace.n_steps_without_probabilities += 1
        return index * spacing - 1, mean_index * spacing - 1

    def _unscale_observation(self, probe_observation: ProbeObservation) -> Array:
        center, half_range = self._observation_scale
        space = self.env.observation_space
        tiled = (probe_observation * len(center))[: len(center)]
        observation: Array = center + half_range * tiled
        return observation.astype(space.dtype).reshape(space.shape)


class RealEnvHook(EnvHook):
    """Keeps the environment's dynamics, and reports each complete training episode."""

    def __init__(self, env: Any, session: Session, spec: RealEnvSpec) -> None:
        super().__init__(env, session)
        self._step_penalty = spec.step_penalty
        self._training_sites = {training.site: training for training in spec.training_sites}
        self._raw_return = 0.0
        self._is_reported = False

    def handle_reset(self, seed: int | None, options: Any) -> ResetResult:
        self._raw_return = 0.0
        self._is_reported = False
        result: ResetResult = self.original_reset(seed=seed, options=options)
        return result

    def handle_step(self, action: Any, episode: ScriptEpisode) -> StepResult:
        result: StepResult = self.original_step(action)
        _, reward, terminated, truncated, info = result
        trace = self.session.trace
        training = self._training_sites.get(episode.site)
        if not training or self._is_reported:
            return result
        if training.is_evaluation(episode):
            if episode.length == STOCHASTICITY_TEST_STEPS:  # The earlier steps counted as training.
                trace.n_steps -= STOCHASTICITY_TEST_STEPS - 1
            return result
        trace.n_steps += 1
        self._raw_return += np.asarray(reward).item()
        if terminated or truncated or episode.length == training.time_limit:
            self._report_episode(episode.length, bool(terminated), info)
        return result

    def _report_episode(self, length: int, terminated: bool, info: dict[str, Any]) -> None:
        success = terminated if self.env.spec.id == MOUNTAIN_CAR else info.get("is_success")
        if success is not None:
            success = bool(success)
        penalized_return = shaped_return(self._raw_return, self._step_penalty, length, terminated)
        self.session.send_episode(Episode(penalized_return, self._raw_return, length, success))
        self._is_reported = True


def patch_gymnasium(session: Session) -> None:
    """Patch every environment that the script creates, and keep it in the script's process."""
    _ACTIVE_SESSION.append(session)
    probe = session.config.probe
    original_time_feature_init = gym.wrappers.TimeAwareObservation.__init__

    def make_gymnasium_env(*args: Any, **kwargs: Any) -> Any:
        env = _make_env(session, *args, **kwargs)
        return env if session.options.api == NEW_API else gym_compat.GymnasiumToGymAdapter(env)

    def make_gym_env(*args: Any, **kwargs: Any) -> Any:
        session.trace.imports_gym = True
        return _make_env(session, *args, **kwargs)

    def init_time_feature(*args: Any, **kwargs: Any) -> None:
        session.trace.has_time_feature = True
        original_time_feature_init(*args, **kwargs)

    _replace_references(_ORIGINAL_MAKE, make_gymnasium_env)
    _replace_references(_ORIGINAL_MAKE_VEC, partial(_make_vector_env, session))
    _replace_references(gym.vector.AsyncVectorEnv, vector_envs.SyncVectorEnvShim)
    _replace_references(vec_env.SubprocVecEnv, vector_envs.DummyVecEnvShim)
    vector_envs.patch_autoreset_steps(session)
    setattr(gym.wrappers.TimeAwareObservation, "__init__", init_time_feature)  # noqa: B010
    if isinstance(probe, TruncationProbe) and probe.time_limits:
        # `NormalizeReward` distinguishes termination from truncation even if the script does not.
        setattr(gym.wrappers.utils.RunningMeanStd, "update", lambda *_: None)  # noqa: B010
    _patch_transform_observation(session)
    gym_compat.install_gym_package(make_gym_env, session.options.api)


def resolve_env_id(env_id: str) -> str:
    """Return `env_id` if Gymnasium supports it, or else its nearest later version."""
    if ":" in env_id:
        return env_id
    namespace, name, version = parse_env_id(env_id)
    ids_by_version = {}
    for spec in gym.registry.values():
        # The oldest MuJoCo versions stay registered, with an entry point that only raises.
        is_removed = getattr(spec.entry_point, "__name__", "").startswith("_raise")
        if (spec.namespace, spec.name) == (namespace, name) and not is_removed:
            ids_by_version[spec.version or 0] = spec.id
    candidates = [number for number in ids_by_version if version is not None and number >= version]
    return ids_by_version[min(candidates)] if candidates else env_id


def _patch_transform_observation(session: Session) -> None:
    """Make `observation_space` optional in `TransformObservation`, as before Gymnasium 1.0."""
    original_init = gym.wrappers.TransformObservation.__init__

    def init_wrapper(wrapper: Any, env: Any, func: Any, *args: Any, **kwargs: Any) -> None:
        if not (args or kwargs):
            call = "TransformObservation(env, f)"
            session.trace.substitutions[call] = call.replace(")", ", None)")
            args = (None,)
        original_init(wrapper, env, func, *args, **kwargs)

    setattr(gym.wrappers.TransformObservation, "__init__", init_wrapper)  # noqa: B010


def _replace_deprecated_id(session: Session, env_id: Any) -> Any:
    if not isinstance(env_id, str) or resolve_env_id(env_id) == env_id:
        return env_id
    session.trace.substitutions[env_id] = resolve_env_id(env_id)
    return resolve_env_id(env_id)


def _make_env(session: Session, id: Any, *args: Any, **kwargs: Any) -> Any:
    requests_window = kwargs.get("render_mode") == "human"
    if requests_window:
        session.trace.requested_window = True
        kwargs["render_mode"] = None
    env = _ORIGINAL_MAKE(_replace_deprecated_id(session, id), *args, **kwargs)
    is_hooked = "step" in vars(env.unwrapped)  # An entry point may itself call `gym.make`.
    if not is_hooked:
        _install_hook(env.unwrapped, session)
    if requests_window:
        vars(env)["render"] = lambda: None
    return env


def _make_vector_env(
    session: Session,
    id: Any,
    num_envs: int = 1,
    vectorization_mode: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Bypass natively vectorized environments, such as CartPole's, which cannot be hooked."""
    if vectorization_mode not in ("async", gym.VectorizeMode.ASYNC):
        vectorization_mode = "sync"
    env_id = _replace_deprecated_id(session, id)
    return _ORIGINAL_MAKE_VEC(env_id, num_envs, vectorization_mode, *args, **kwargs)


def _install_hook(env: Any, session: Session) -> None:
    probe = session.config.probe
    trace = session.trace
    env_id = env.spec.id
    is_new_id = env_id not in trace.env_ids
    trace.env_ids[env_id] = None
    if session.options.env_id and env_id != resolve_env_id(session.options.env_id):
        env.step = partial(_step_other_env, session, env.step)
    elif is_new_id and trace.n_updates and trace.envs:  # The script starts its next task.
        session.exit_process(is_script_done=True)
    else:
        _validate_spaces(env)
        if get_call_stack() not in trace.envs:
            trace.envs[get_call_stack()] = _describe_env(env)
        if isinstance(probe, RealEnvSpec):
            RealEnvHook(env, session, probe)
        else:
            ProbeEnvHook(env, session, probe)
    env.np_random = np.random.Generator(np.random.PCG64(session.seeds.map_seed()))
    env.action_space.seed(session.seeds.map_seed())
    # A hook cannot be copied or pickled, so a copy of the environment gets a new one.
    env.__reduce_ex__ = lambda _protocol: (_restore_env, (type(env), _get_unhooked_state(env)))


def _validate_spaces(env: Any) -> None:
    if not _is_continuous(env.observation_space):
        raise InputError(
            f"observation_space must be a floating-point Box, but {env.spec.id} has"
            f" {env.observation_space}"
        )
    if not (_is_continuous(env.action_space) or isinstance(env.action_space, gym.spaces.Discrete)):
        raise InputError(
            f"action_space must be Box or Discrete, but {env.spec.id} has {env.action_space}"
        )


def _is_continuous(space: Any) -> bool:
    return isinstance(space, gym.spaces.Box) and space.dtype is not None and space.dtype.kind == "f"


def _get_center_and_half_range(space: Any) -> tuple[Array, Array]:
    """Return the affine map from [-1, 1] to `space`; the identity where `space` is unbounded."""
    low = space.low.astype(float).ravel()
    high = space.high.astype(float).ravel()
    is_bounded = np.maximum(-low, high) < 1e6
    low = np.where(is_bounded, low, -1)
    high = np.where(is_bounded, high, 1)
    return (low + high) / 2, (high - low) / 2


def _describe_env(env: Any) -> RequestedEnv:
    spec = env.spec
    defaults = gym.registry.get(spec.id, spec).kwargs | {"render_mode": env.render_mode}
    kwargs = {k: v for k, v in spec.kwargs.items() if repr(v) != repr(defaults.get(k))}
    is_discrete = not _is_continuous(env.action_space)
    clips_actions = is_discrete or _detect_action_clipping(env)
    action_size = gym.spaces.flatdim(env.action_space)
    return RequestedEnv(spec.id, deepcopy(kwargs), is_discrete, action_size, clips_actions)


def _detect_action_clipping(env: Any) -> bool:
    high = env.action_space.high
    transitions = []
    for action in (high, high + 1):
        env.reset(seed=0)
        observation, reward, *_ = env.step(action)
        transitions.append(np.append(observation, reward))
    return np.array_equal(transitions[0], transitions[1])


def _get_unhooked_state(env: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(env).items() if name not in HOOKED_ATTRIBUTES}


def _restore_env(cls: type, state: dict[str, Any]) -> Any:
    env: Any = object.__new__(cls)
    vars(env).update(state)
    _install_hook(env, *_ACTIVE_SESSION)
    return env


def _replace_references(old: Any, new: object) -> None:
    """Rebind `old` in the module that defines it, and in each package above that exports it."""
    module_name, name = old.__module__, old.__name__
    while module_name:
        namespace = vars(sys.modules[module_name])
        if namespace.get(name) is old:
            namespace[name] = new
        module_name = module_name.rpartition(".")[0]
