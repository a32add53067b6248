"""Selection of the `VecNormalize` statistics for a model's zip file."""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecNormalize

from mountaincar_ppo.errors import InputError
from mountaincar_ppo.runs.file_utils import wrap_read_errors
from mountaincar_ppo.runs.logger import EPISODES
from mountaincar_ppo.runs.run import CONFIG, SB3_NORMALIZER, Run
from mountaincar_ppo.sb3.metadata import get_metadata
from mountaincar_ppo.sb3.policy import ArticlePolicy
from mountaincar_ppo.sb3.rl_zoo import ZooRunConfig

NO_STATISTICS = "none"
HUB_STATISTICS = "vec_normalize.pkl"
OLD_GYM_MESSAGE = (
    "it was saved with the old gym package. Load it where gym is installed, and save it again with"
    " Gymnasium's spaces"
)


def load_statistics(
    model_path: Path, data: dict[str, Any], zoo_config: ZooRunConfig | None, option: str | None
) -> VecNormalize | None:
    """Load the statistics that a model's observations were normalized with.

    :param model_path: The model's zip file.
    :param data: The model's attributes, as SB3 saved them.
    :param zoo_config: RL Zoo's configuration of the model, if it has one.
    :param option: The value of `--vec-normalize`: a path, "none", or None for the default.
    :return: The statistics, or None if the model takes raw observations.
    :raises InputError: If the statistics are missing, ambiguous or for other spaces.
    """
    if option == NO_STATISTICS:
        return None
    if option is None and (metadata := get_metadata(data)):
        embedded = metadata["vec_normalize"]
        return pickle.loads(embedded) if embedded else None
    path = _find_statistics(model_path, data, zoo_config) if option is None else Path(option)
    if path is None:
        return None
    vec_normalize = _load_vec_normalize(path)
    try:
        check_for_correct_spaces(vec_normalize, data["observation_space"], data["action_space"])
    except ValueError as error:
        raise InputError(f"{path} is not for the spaces of {model_path}. {error}") from None
    return vec_normalize


@contextmanager
def wrap_unpickling_errors(path: Path) -> Iterator[None]:
    """Raise an `InputError` that names `path`, and tells a missing module from a corrupt file."""
    with wrap_read_errors(path):
        try:
            yield
        except ModuleNotFoundError as error:
            if str(error.name).partition(".")[0] == "gym":
                raise InputError(OLD_GYM_MESSAGE) from None
            raise InputError(f"it needs the module {error.name}, which is not installed") from None


def _find_statistics(
    model_path: Path, data: dict[str, Any], zoo_config: ZooRunConfig | None
) -> Path | None:
    """Find the statistics file by its name. Raise `InputError` unless that is unambiguous."""
    if (paired_path := _get_paired_path(model_path)).exists():
        return paired_path
    if zoo_config and zoo_config.values.get("normalize"):
        hub_path = zoo_config.directory / HUB_STATISTICS
        return hub_path if hub_path.exists() else zoo_config.directory / SB3_NORMALIZER

    model_paths = list(model_path.parent.glob("*.zip"))
    paths = [
        path
        for path in sorted(model_path.parent.glob("*.pkl"))
        if "norm" in path.stem.lower()
        and not path.stem.endswith("_steps")
        and path not in map(_get_paired_path, model_paths)
    ]
    is_marked = _is_marked_as_normalized(model_path, data)
    if is_marked and len(paths) == len(model_paths) == 1 and not _is_disabled(paths[0]):
        return paths[0]
    names = [path.name for path in paths if _has_observation_statistics(path)]
    if is_marked:
        problem = f"its VecNormalize statistics are unknown, as {paired_path.name} is missing"
    elif names:  # SB3 sets the mark only when `learn` resets the environment.
        problem = "it does not record whether it was trained with VecNormalize"
    else:
        return None
    candidates = f" (candidates: {', '.join(names)})" if names else ""
    raise InputError(
        f"cannot evaluate {model_path}: {problem}{candidates}. Pass --vec-normalize FILE, or"
        f" --vec-normalize {NO_STATISTICS} if its observations were not normalized"
    )


def _get_paired_path(model_path: Path) -> Path:
    """Return the statistics path that is named after a model, as by `CheckpointCallback`.

    >>> [_get_paired_path(Path(name)).name for name in ("rl_500_steps.zip", "ppo.zip")]
    ['rl_vecnormalize_500_steps.pkl', 'ppo_vecnormalize.pkl']
    """
    if match := re.fullmatch(r"(.*)_(\d+_steps)", model_path.stem):
        return model_path.with_name(f"{match[1]}_vecnormalize_{match[2]}.pkl")
    return model_path.with_name(f"{model_path.stem}_vecnormalize.pkl")


def _is_marked_as_normalized(model_path: Path, data: dict[str, Any]) -> bool:
    """Return whether a model may have been trained with `VecNormalize`, by its stored data."""
    if data.get("_last_original_obs") is not None:
        return True
    # A zip file that a resumed run of format 4 or older saved lacks that attribute.
    if "features_extractor_class" in data["policy_kwargs"]:  # The normalization is built in.
        return False
    for directory in model_path.resolve().parents:
        if (directory / CONFIG).is_file() and (directory / EPISODES).is_file():
            return Run(directory).config.settings.normalize_obs
    return issubclass(data["policy_class"], ArticlePolicy) and data["_last_obs"] is not None


def _is_disabled(path: Path) -> bool:
    """Return whether a file has observation statistics that it does not apply, as an export's."""
    vec_normalize = _load_vec_normalize(path)
    obs_rms = vars(vec_normalize).get("obs_rms")
    return not vec_normalize.norm_obs and getattr(obs_rms, "count", 0) >= 1


def _has_observation_statistics(path: Path) -> bool:
    try:
        return _load_vec_normalize(path).norm_obs
    except InputError:  # The file belongs to another program.
        return False


def _load_vec_normalize(path: Path) -> VecNormalize:
    with wrap_unpickling_errors(path):
        vec_normalize = pickle.loads(path.read_bytes())
        if not isinstance(vec_normalize, VecNormalize):
            raise InputError(f"expected a VecNormalize, got {type(vec_normalize).__name__}")
    return vec_normalize
