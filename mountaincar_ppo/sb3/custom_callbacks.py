"""Construction of custom callbacks, and the logger and normalization that they expect from SB3."""

import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    EvalCallback,
)
from stable_baselines3.common.vec_env import VecNormalize, unwrap_vec_normalize

from mountaincar_ppo.config.values import is_callback_object
from mountaincar_ppo.envs.global_rng import release_global_rng
from mountaincar_ppo.envs.import_utils import create_instance, iter_class_specs
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.sb3.callback_output import CallbackOutputFormat, SummarySink


class CustomCallbackList(CallbackList):
    """The callbacks of the `callback` setting. Their logger is dumped after each rollout.

    :param class_specs: The value of the `callback` setting.
    :param run_directory: The directory of the run, which replaces `{run}` in arguments.
    :param pickled_objects: The callback objects that `class_specs` refers to. They come from the
        calling process, never from a file.
    :raises InputError: If a callback cannot be built, or its object is missing.
    """

    def __init__(
        self, class_specs: Sequence[Any], run_directory: Path, pickled_objects: bytes = b""
    ) -> None:
        objects = iter(pickle.loads(pickled_objects) if pickled_objects else [])
        callbacks = []
        for name, arguments in iter_class_specs(class_specs, run_directory):
            if not is_callback_object(name):
                callbacks.append(create_instance(name, arguments, expected_type=BaseCallback))
            elif isinstance(callback := next(objects, None), BaseCallback):
                callbacks.append(callback)
            else:
                raise InputError(
                    f"{name} must be an SB3 callback, given from Python as `callback=`"
                )
        super().__init__(callbacks)
        self._run_directory = run_directory
        self._is_update_pending = False

    def open_output(self, sink: SummarySink, file_sizes: dict[str, int]) -> CallbackOutputFormat:
        """Create the logger's TensorBoard output. The caller closes it after training."""
        self._output = CallbackOutputFormat(sink, self._run_directory, file_sizes)
        return self._output

    def _init_callback(self) -> None:
        self.logger.dir = str(self._run_directory)
        self.logger.output_formats.append(self._output)
        for callback in _iter_callbacks(self):
            if isinstance(callback, EvalCallback):
                _match_normalization(callback, self.model.get_vec_normalize_env())
        super()._init_callback()

    def _on_step(self) -> bool:
        release_global_rng()
        return super()._on_step()

    def _on_rollout_start(self) -> None:
        release_global_rng()
        self._exclude_update_metrics()
        super()._on_rollout_start()

    def _on_rollout_end(self) -> None:
        super()._on_rollout_end()
        self.logger.dump(self.model.num_timesteps)
        self._is_update_pending = True

    def _on_training_end(self) -> None:
        self._exclude_update_metrics()
        super()._on_training_end()
        self.logger.dump(self.model.num_timesteps)

    def _exclude_update_metrics(self) -> None:
        """Avoid writing `train/*` twice, but leave the values in the logger for callbacks."""
        if self._is_update_pending:
            self._output.mark_as_logged(self.logger.name_to_value)
            self._is_update_pending = False


def _iter_callbacks(callback: BaseCallback) -> Iterator[BaseCallback]:
    """Yield `callback` and, recursively, the children of list and event callbacks."""
    yield callback
    children = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    if isinstance(callback, CallbackList):
        children += callback.callbacks
    for child in children:
        if isinstance(child, BaseCallback):
            yield from _iter_callbacks(child)


def _match_normalization(callback: EvalCallback, training_env: VecNormalize | None) -> None:
    """Normalize the observations of `callback.eval_env` if and only if `training_env` does."""
    vec_normalize = unwrap_vec_normalize(callback.eval_env)
    if training_env and not vec_normalize:
        vec_normalize = VecNormalize(callback.eval_env, training=False, norm_reward=False)
        callback.eval_env = vec_normalize
    if vec_normalize:
        vec_normalize.norm_obs = bool(training_env and training_env.norm_obs)
