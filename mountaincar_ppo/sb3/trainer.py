"""The `Trainer` implementation for SB3's algorithms."""

import json
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor

from callbacks import AfterUpdateCallback, ClipStoredActionsCallback, EpisodeReturnCallback
from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.settings import Settings
from mountaincar_ppo.envs.spaces import get_action_bounds
from mountaincar_ppo.numerics.arrays import Array, Arrays, is_finite, require_finite
from mountaincar_ppo.runs.protocols import TrainingCallback
from mountaincar_ppo.sb3 import checkpoint
from mountaincar_ppo.sb3.callback_output import CallbackOutputFormat
from mountaincar_ppo.sb3.custom_callbacks import CustomCallbackList
from mountaincar_ppo.sb3.export import export_parameters, serialize_model
from mountaincar_ppo.sb3.fast_path import supports_fast_path, use_fast_path
from mountaincar_ppo.sb3.metadata import attach_metadata
from mountaincar_ppo.sb3.model_builder import SpacesOnlyEnv, build_model
from wrappers import TOTALS, EpisodeReplay
from wrappers.types import Env, StepResult, Wrapper

EVENT_SIZES_KEY = "callback_event_sizes"


class SB3Trainer:
    """Trains an SB3 model, and reports its episodes and updates through callbacks.

    :param config: The configuration of the run.
    :param envs: The training environments.
    :param custom_callbacks: The custom callbacks, if the run has any.
    """

    def __init__(
        self,
        config: RunConfig,
        envs: list[EpisodeReplay],
        custom_callbacks: CustomCallbackList | None = None,
    ) -> None:
        # On small networks, validating distribution arguments takes a sixth of the training time.
        # The NaN checks after each rollout and update replace it.
        torch.distributions.Distribution.set_default_validate_args(False)
        torch.set_num_threads(1)
        self.config = config
        self.settings = config.settings
        self._action_bounds = get_action_bounds(envs[0])
        self._custom_callbacks = custom_callbacks
        self._callback_output: CallbackOutputFormat | None = None
        self._restored_event_sizes: dict[str, int] = {}
        if custom_callbacks:  # Many callbacks read `info["episode"]` or `ep_info_buffer`.
            for env in envs:
                env.env = Monitor(env.env)
        self._envs = envs
        self.algorithm = build_model(config.algo, envs, config.settings, config.seed)
        attach_metadata(self.algorithm, config)
        self.callbacks: list[BaseCallback] = []  # Additional ones, which may inspect the model.
        self._builtin_callbacks: list[BaseCallback] = []
        if self.settings.store_clipped_actions:
            self._builtin_callbacks.append(ClipStoredActionsCallback())

    def learn(self, callback: TrainingCallback) -> int:
        """Train until `n_timesteps` or until a callback stops training. Return the step count."""
        callbacks = [*self._builtin_callbacks, *self.callbacks]
        if self.settings.is_generic:
            reporter = _StepReporter(callback, self.algorithm.num_timesteps, self.settings)
            for env in self._envs:
                env.env = _ReportSteps(env.env, reporter)
            callbacks.append(AfterUpdateCallback(reporter.on_update_end))
        else:
            callbacks += [
                _CheckFiniteCallback(),
                EpisodeReturnCallback(callback.on_episode_end),
                AfterUpdateCallback(callback.on_update_end, callback.on_rollout_collected),
            ]
        with ExitStack() as stack:
            has_external_callbacks = self.callbacks or self._custom_callbacks
            if supports_fast_path(self.algorithm) and not has_external_callbacks:
                stack.enter_context(use_fast_path(self.algorithm))
            if self._custom_callbacks:
                self._callback_output = self._custom_callbacks.open_output(
                    callback.on_summary, self._restored_event_sizes
                )
                stack.callback(self._callback_output.close)
                callbacks.append(self._custom_callbacks)
            # SB3 adds `num_timesteps` to the first argument, so a resumed run keeps its schedule.
            self.algorithm.learn(
                self.settings.n_timesteps - self.algorithm.num_timesteps,
                callback=callbacks,
                log_interval=None,
                reset_num_timesteps=False,
            )
        return int(self.algorithm.num_timesteps)

    def get_parameters(self) -> Arrays:
        """Return the weights, the normalization statistics and the action bounds."""
        return checkpoint.get_parameters(self.algorithm) | self._action_bounds

    def has_finite_parameters(self) -> bool:
        """Return whether every weight is finite."""
        return all(map(is_finite, checkpoint.get_parameters(self.algorithm).values()))

    def set_parameters(self, model: Arrays) -> None:
        """Load another run's weights and statistics before training."""
        checkpoint.set_parameters(self.algorithm, model)

    def get_observations(self) -> Array:
        """Return the latest observation of each environment, before normalization."""
        if vec_normalize := self.algorithm.get_vec_normalize_env():
            return np.asarray(vec_normalize.get_original_obs())
        return np.asarray(self.algorithm._last_obs)

    def get_state(self) -> Arrays:
        """Return the state that `restore` needs to resume exactly after the latest update."""
        settings = self.settings
        is_customized = settings.is_generic or settings.algo_class or settings.policy_kwargs
        state = checkpoint.get_training_state(self.algorithm, bool(is_customized))
        if self._callback_output:
            event_sizes = self._callback_output.get_file_sizes()
            state[EVENT_SIZES_KEY] = np.array(json.dumps(event_sizes))
        return state

    def restore_state(self, state: Arrays, observations: Array) -> None:
        """Resume from `state`, given the current raw `observations` of the environments."""
        checkpoint.restore_training_state(self.algorithm, state, observations)
        self._builtin_callbacks.append(_RestoreRngCallback(state))
        if EVENT_SIZES_KEY in state:
            self._restored_event_sizes = json.loads(state[EVENT_SIZES_KEY].item())

    def export_files(self) -> dict[str, bytes]:
        """Return the contents of `model.zip` and any `vecnormalize.pkl`. Call after training."""
        if self.settings.rescale_actions:  # SB3 then loads the model without `ArticlePolicy`.
            env = SpacesOnlyEnv(self.algorithm.observation_space, self.algorithm.action_space)
            return export_parameters(self.config, self.get_parameters(), env)
        return serialize_model(self.algorithm, self.algorithm.get_vec_normalize_env(), self.config)


class _StepReporter:
    """Reports the episodes and updates of a generic algorithm, whose `locals` may hold neither."""

    def __init__(self, callback: TrainingCallback, step: int, settings: Settings) -> None:
        self._callback = callback
        self._settings = settings
        self._step = self._reported_step = step

    def on_step(self, result: StepResult) -> None:
        observation, reward, terminated, truncated, info = result
        self._step += 1
        require_finite(observation, "the environment's observations")
        require_finite(np.asarray(reward), "the environment's rewards")
        if terminated or truncated:
            self._callback.on_episode_end(self._step, info[TOTALS])

    def on_update_end(self, step: int, metrics: dict[str, float]) -> None:
        interval = self._settings.rollout_size
        if step // interval > self._reported_step // interval or step >= self._settings.n_timesteps:
            self._reported_step = step
            self._callback.on_update_end(step, metrics)


class _ReportSteps(Wrapper):
    def __init__(self, env: Env, reporter: _StepReporter) -> None:
        super().__init__(env)
        self._reporter = reporter

    def step(self, action: Any) -> StepResult:
        result = self.env.step(action)
        self._reporter.on_step(result)
        return result


class _CheckFiniteCallback(BaseCallback):
    """Raises `FloatingPointError` if a rollout has a non-finite observation or reward."""

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if info["TimeLimit.truncated"]:
                require_finite(info["terminal_observation"], "the environment's observations")
        return True

    def _on_rollout_end(self) -> None:
        buffer = self.locals["rollout_buffer"]
        require_finite(buffer.observations, "the environment's observations")
        require_finite(buffer.rewards, "the environment's rewards")


class _RestoreRngCallback(BaseCallback):
    """Restores the random number generators at the start of the first rollout."""

    def __init__(self, state: Arrays) -> None:
        super().__init__()
        self._state = state

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        if self.n_calls == 0:
            checkpoint.restore_rng_state(self.model, self._state)
