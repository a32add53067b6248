"""The task and the normalization statistics that each zip file saved by a run contains.

SB3's `save` stores every attribute of a model, so one attribute covers all callbacks that save it.
It is stored as a dictionary of built-in types, which loads without this package.
"""

import pickle
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from mountaincar_ppo.config.run_config import RunConfig

ATTRIBUTE = "run_metadata"
TASK_SETTINGS = {"step_penalty", "max_episode_steps", "env_kwargs", "env_wrapper", "info_keywords"}


def attach_metadata(model: BaseAlgorithm, config: RunConfig) -> None:
    """Make `model.save` store the task of `config` and the statistics at the time of the call."""
    setattr(model, ATTRIBUTE, _LazyMetadata(model, config))


def get_metadata(data: dict[str, Any]) -> dict[str, Any] | None:
    """Return the metadata among a zip file's attributes, or None if it is absent or stale.

    It is stale if another program has loaded the model, trained it further and saved it again.
    """
    metadata: dict[str, Any] | None = data.get(ATTRIBUTE)
    if metadata and metadata["counters"] == _get_counters(data):
        return metadata
    return None


def _get_counters(attributes: dict[str, Any]) -> list[int]:
    return [attributes["num_timesteps"], attributes["_n_updates"]]


class _LazyMetadata:
    """An object that pickles as the current metadata of a model."""

    __slots__ = ("_config", "_model")  # SB3 would write the contents of a `__dict__` as text.

    def __init__(self, model: BaseAlgorithm, config: RunConfig) -> None:
        self._model = model
        self._config = config

    def __reduce__(self) -> tuple[Any, ...]:
        vec_normalize = self._model.get_vec_normalize_env()
        needs_statistics = vec_normalize is not None and vec_normalize.norm_obs
        metadata = {
            "algo": self._config.algo,
            "env": self._config.env,
            "settings": self._config.settings.model_dump(mode="json", include=TASK_SETTINGS),
            "counters": _get_counters(vars(self._model)),
            # Bytes, because an unpickled `VecNormalize` cannot be pickled again.
            "vec_normalize": pickle.dumps(vec_normalize) if needs_statistics else None,
        }
        return dict, (metadata,)
