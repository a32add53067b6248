"""In-process substitutes for subprocess vector environments, and hooks on autoreset steps."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import vec_env

from mountaincar_ppo.script_checker.instrumentation.session import Session
from mountaincar_ppo.script_checker.probe_envs import IMPULSE_REWARD, ImpulseRewardProbe


class SyncVectorEnvShim(gym.vector.SyncVectorEnv):
    """Replaces `AsyncVectorEnv`."""

    def __init__(self, env_fns: Any, *_: Any, **kwargs: Any) -> None:
        supported_keys = {"copy", "observation_mode", "autoreset_mode"} & kwargs.keys()
        super().__init__(env_fns, **{key: kwargs[key] for key in supported_keys})
        self._pending_result: Any = None

    def reset_async(self, seed: Any = None, options: Any = None) -> None:
        self._pending_result = self.reset(seed=seed, options=options)

    def step_async(self, actions: Any) -> None:
        self._pending_result = self.step(actions)

    def call_async(self, name: str, *args: Any, **kwargs: Any) -> None:
        self._pending_result = self.call(name, *args, **kwargs)

    def step_wait(self, timeout: float | None = None) -> Any:
        return self._pending_result

    reset_wait = call_wait = step_wait


class DummyVecEnvShim(vec_env.DummyVecEnv):
    """Replaces `SubprocVecEnv`."""

    def __init__(self, env_fns: Any, start_method: str | None = None) -> None:
        super().__init__(env_fns)


def patch_autoreset_steps(session: Session) -> None:
    """Count and reward Gymnasium's autoreset steps, which never reach an `EnvHook.step`."""
    original_vector_step = gym.vector.SyncVectorEnv.step
    original_wrapper_step = gym.wrappers.Autoreset.step

    def step_vector(envs: Any, actions: Any) -> Any:
        reset_indices = []
        if envs.autoreset_mode == gym.vector.AutoresetMode.NEXT_STEP:
            reset_indices = np.flatnonzero(envs._autoreset_envs).tolist()
        session.probabilities.drop_rows(reset_indices)
        result = original_vector_step(envs, actions)
        for index in reset_indices:
            result[1][index] = _record_reset_step(session)
        return result

    def step_wrapper(env: Any, action: Any) -> Any:
        is_reset_step = env.autoreset
        observation, reward, *rest = original_wrapper_step(env, action)
        if is_reset_step:
            reward = _record_reset_step(session)
        return observation, reward, *rest

    setattr(gym.vector.SyncVectorEnv, "step", step_vector)  # noqa: B010
    setattr(gym.wrappers.Autoreset, "step", step_wrapper)  # noqa: B010


def _record_reset_step(session: Session) -> float:
    """Count an autoreset step, and return its reward."""
    probe = session.config.probe
    session.trace.n_reset_steps += 1
    is_first = session.trace.n_reset_steps == 1
    if isinstance(probe, ImpulseRewardProbe) and probe.episode_index is None and is_first:
        session.trace.impulse_step = session.trace.n_steps
        return probe.sign * IMPULSE_REWARD
    return 0.0
