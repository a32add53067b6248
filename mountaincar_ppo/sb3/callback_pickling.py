"""Serialization of callback objects, including the vectorized environments that they hold."""

import inspect
from typing import Any

from stable_baselines3.common.vec_env import VecEnvWrapper

from mountaincar_ppo.envs.caller_context import ScriptPickler


def pickle_callbacks(callbacks: list[Any]) -> bytes:
    """Serialize `callbacks` for a worker process, which reads them with `pickle.loads`."""
    return _VecEnvPickler.dumps(callbacks)


class _VecEnvPickler(ScriptPickler):
    """A pickler that preserves each `VecEnvWrapper` together with its `venv`.

    By default `VecNormalize` drops its `venv`, and SB3's other wrappers cannot be pickled.
    """

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, VecEnvWrapper):
            return super().reducer_override(value)
        attributes = dict(vars(value))
        del attributes["class_attributes"]
        return _restore_wrapper, (type(value), attributes)


def _restore_wrapper(cls: type[VecEnvWrapper], attributes: dict[str, Any]) -> VecEnvWrapper:
    wrapper = object.__new__(cls)
    vars(wrapper).update(attributes, class_attributes=dict(inspect.getmembers(cls)))
    return wrapper
