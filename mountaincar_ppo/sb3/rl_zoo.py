"""The command-line arguments and hyperparameters that RL Zoo stores with a model."""

from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML

from mountaincar_ppo.envs.import_utils import import_object
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.runs.discovery import ZOO_ARGUMENTS
from mountaincar_ppo.runs.file_utils import wrap_read_errors

ZOO_HYPERPARAMS = "config.yml"
# These wrap a `VecEnv`, and evaluation steps plain Gymnasium environments.
UNSUPPORTED_KEYS = ("vec_env_wrapper", "frame_stack")


class ZooRunConfig(NamedTuple):
    """The merged contents of `args.yml` and `config.yml`, and the directory that holds them."""

    directory: Path
    values: dict[str, Any]

    def validate_keys(self) -> None:
        """Raise `InputError` for a setting that RL Zoo's `enjoy` applies and evaluation cannot."""
        for key in UNSUPPORTED_KEYS:
            if self.values.get(key):
                raise InputError(
                    f"{self.directory / ZOO_HYPERPARAMS}: {key}: {self.values[key]!r:.80} is not"
                    " supported; evaluate this model with RL Zoo's enjoy"
                )

    def import_packages(self) -> None:
        """Import the `gym_packages`, which register environments."""
        for package in self.values.get("gym_packages", []):
            try:
                import_object(package)
            except InputError as error:
                path = self.directory / ZOO_ARGUMENTS
                raise InputError(f"{path}: gym_packages: {error}") from None


def find_zoo_config(model_path: Path) -> ZooRunConfig | None:
    """Find RL Zoo's configuration of a model.

    Training stores it in a subdirectory named after the environment, and `push_to_hub` in the
    model's directory.

    :param model_path: The model's zip file.
    :return: The configuration, or None if there is none.
    :raises InputError: If there are several, or a file is corrupt.
    """
    configs = []
    for directory in (model_path.parent, *sorted(model_path.parent.glob("*/"))):
        arguments_path, hyperparams_path = directory / ZOO_ARGUMENTS, directory / ZOO_HYPERPARAMS
        if not (arguments_path.is_file() and hyperparams_path.is_file()):
            continue
        # As in `enjoy`, the `env_kwargs` argument overrides the hyperparameter.
        values = _read_yaml(hyperparams_path) | _read_yaml(arguments_path)
        env_name = str(values.get("env")).replace("/", "-")
        if "env" in values and (directory == model_path.parent or directory.name == env_name):
            configs.append(ZooRunConfig(directory, values))
    if len(configs) > 1:
        directories = " and ".join(str(config.directory) for config in configs)
        raise InputError(
            f"{directories} each contain {ZOO_ARGUMENTS}; keep only that of {model_path}"
        )
    return configs[0] if configs else None


def _read_yaml(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path):
        yaml = YAML(typ="rt")  # Round-trip mode reads Python tags as data, and builds no object.
        yaml.version = (1, 1)
        document = yaml.load(path)
        if not isinstance(document, dict):  # An `OrderedDict` is stored as a list of pairs.
            (pairs,) = document
            document = dict(pairs)
        return {key: value for key, value in document.items() if value is not None}
