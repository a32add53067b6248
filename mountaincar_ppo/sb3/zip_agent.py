"""The settings and parameters of an SB3 zip file, for `--trained-agent`."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from gymnasium.spaces import Box
from stable_baselines3.common.utils import FloatSchedule

from mountaincar_ppo.config.algorithms import ALGORITHMS
from mountaincar_ppo.config.rl_zoo import expand_policy_kwargs
from mountaincar_ppo.envs.spaces import get_action_bounds
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.numerics.arrays import Arrays
from mountaincar_ppo.sb3.arguments import get_default_arguments
from mountaincar_ppo.sb3.checkpoint import get_policy_parameters
from mountaincar_ppo.sb3.external_models import load_external_model, read_zip_file
from mountaincar_ppo.sb3.external_statistics import wrap_unpickling_errors
from mountaincar_ppo.sb3.model_builder import SpacesOnlyEnv
from wrappers import EpisodeReplay

SCHEDULE_KEYS = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")
# These are stored in another form than the constructor takes, so they get their defaults.
DERIVED_KEYS = ("rollout_buffer_class", "replay_buffer_class", "action_noise", "stats_window_size")


class ZipAgent(NamedTuple):
    """A zip file's model, in the form of a run's."""

    algo: str
    env: str | None
    settings: dict[str, Any]
    parameters: Arrays
    n_timesteps: int


def load_zip_agent(path: Path, vec_normalize: str | None) -> ZipAgent:
    """Read a model that SB3 saved. This unpickles the file, so the caller requires trust.

    :param path: The zip file.
    :param vec_normalize: The value of `--vec-normalize`.
    :return: The algorithm, its settings, and its weights with any normalization statistics.
    :raises InputError: If the file is corrupt, or its settings cannot be stored as JSON.
    """
    model = load_external_model(path, vec_normalize)
    with wrap_unpickling_errors(path):
        data, _ = read_zip_file(path, custom_objects={})
    if not isinstance(data["policy_kwargs"].get("features_extractor_class", type), type):
        raise InputError(f"{path} has its normalization built in; pass its run directory instead")
    space = model.policy.observation_space
    if not (isinstance(space, Box) and len(space.shape) == 1):
        raise InputError(f"{path} must have one-dimensional Box observations, got {space!s:.200}")
    algo = _find_algorithm(path, data)
    names = get_default_arguments(resolve_name(ALGORITHMS[algo].sb3_class))
    settings = {
        key: _convert_attribute(key, data[key])
        for key in names
        if key not in DERIVED_KEYS and data.get(key) not in (None, {})
    }
    settings = expand_policy_kwargs(settings, algo) | model.settings
    settings["n_envs"] = data["n_envs"]
    if statistics := model.vec_normalize:
        options = {(True, True): True, (True, False): "obs", (False, True): "reward"}
        settings["normalize"] = options.get((statistics.norm_obs, statistics.norm_reward), False)
    env = SpacesOnlyEnv(model.policy.observation_space, model.policy.action_space)
    parameters = get_policy_parameters(model.policy, model.vec_normalize)
    parameters |= get_action_bounds(EpisodeReplay(env))
    return ZipAgent(algo, model.env, settings, parameters, data["num_timesteps"])


def _find_algorithm(path: Path, data: dict[str, Any]) -> str:
    """Return the algorithm with this policy class whose arguments the zip file holds most of."""
    counts = {}
    for name, algorithm in ALGORITHMS.items():
        algorithm_class = resolve_name(algorithm.sb3_class)
        if data["policy_class"] in algorithm_class.policy_aliases.values():
            counts[name] = len(data.keys() & get_default_arguments(algorithm_class))
    if not counts:
        raise InputError(f"{path} has the custom policy class {data['policy_class'].__name__}")
    return max(counts, key=counts.__getitem__)


def _convert_attribute(key: str, value: Any) -> Any:
    if key == "train_freq":
        return [value.frequency, value.unit.value]
    if key not in SCHEDULE_KEYS:
        return value
    start, middle, end = map(FloatSchedule(value), (1.0, 0.5, 0.0))
    if start == middle == end:
        return start
    if end == 0 and abs(middle - start / 2) < 1e-9 * start:
        return f"lin_{start}"
    raise InputError(f"the zip file's {key} is neither constant nor a linear schedule to 0")
