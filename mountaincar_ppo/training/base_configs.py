"""The configurations that overrides apply to: those of presets, or of a trained agent."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from mountaincar_ppo.config.algorithms import ALGORITHMS
from mountaincar_ppo.config.presets import DEFAULT_ENV, Presets
from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.settings import get_setting_keys, validate_model
from mountaincar_ppo.config.values import is_callback_object
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.envs.import_utils import require_registered
from mountaincar_ppo.envs.policy_evaluation import get_default_eval_episodes
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError, create_unknown_name_error
from mountaincar_ppo.numerics.arrays import Arrays, hash_arrays
from mountaincar_ppo.policies.factory import NUMPY_ALGORITHMS
from mountaincar_ppo.policies.numpy_policy import has_matching_spaces
from mountaincar_ppo.runs.discovery import StrPath, find_runs
from mountaincar_ppo.runs.loading import load_run_policy
from mountaincar_ppo.runs.run import INITIAL, serialize_arrays
from mountaincar_ppo.runs.trust import TRAINING_CODE_KEYS, require_trust
from mountaincar_ppo.training.custom_code_checks import find_base_algorithm
lazy from mountaincar_ppo.sb3.zip_agent import load_zip_agent


class BaseConfigs(NamedTuple):
    """One base configuration per preset and algorithm, and what they were loaded from."""

    configs: list[RunConfig]
    files: dict[str, bytes]  # copied into each new run directory
    presets: Presets | None = None
    model: Arrays | None = None  # the trained agent's parameters

    def check_spaces(self, configs: Iterable[RunConfig], env_checker: EnvChecker) -> None:
        """Raise `InputError` if the trained agent's spaces do not match those of `configs`."""
        for task in {Task.from_config(config) for config in configs}:
            if self.model and not has_matching_spaces(self.model, env_checker.check(task).spaces):
                raise InputError(
                    f"the observation or action space of {task.env} does not match --trained-agent"
                )

    def with_budget(self, n_timesteps: int | str | None) -> BaseConfigs:
        """Set `n_timesteps`. It is not an override, so the variant keeps the preset's name."""
        if n_timesteps is None:
            return self
        budget = {"n_timesteps": n_timesteps}
        return self._replace(configs=[config.with_settings(budget) for config in self.configs])

    def with_options(self, **options: Any) -> BaseConfigs:
        """Set fields of each config, except those given as None."""
        updates = {name: value for name, value in options.items() if value is not None}
        return self._replace(
            configs=[validate_model(RunConfig, dict(config) | updates) for config in self.configs]
        )


def load_preset_configs(
    env: str, names: Sequence[str], algos: Sequence[str], conf_file: StrPath | None = None
) -> BaseConfigs:
    """Load one base configuration for each preset and algorithm.

    :param env: A Gymnasium id, or `module:Id`.
    :param names: The preset names.
    :param algos: The algorithm names.
    :param conf_file: The presets file. Default: hyperparams.yml.
    :return: The base configurations.
    :raises InputError: If a name is unknown, or the file is invalid.
    """
    if ":" not in env:  # A module is imported only in the process that checks it.
        require_registered(env)
    presets = Presets(env, conf_file)
    algorithms = list(map(_resolve_algo, dict.fromkeys(algos)))
    fields = []
    for name, (algo, class_setting) in product(dict.fromkeys(names), algorithms):
        settings = presets.get_settings(name, algo, class_setting)
        fields.append({"algo": algo, "env": env, "preset": name, "settings": settings})
    base_configs = BaseConfigs([validate_model(RunConfig, entry) for entry in fields], {}, presets)
    return base_configs.with_options(final_eval_episodes=get_default_eval_episodes(env))


def load_agent_configs(
    path: StrPath,
    env: str | None,
    algos: Sequence[str],
    trust: bool,
    vec_normalize: str | None = None,
) -> BaseConfigs:
    """Load the settings and final model of a run or an SB3 zip file as base configurations.

    The model is copied into each new run, which then does not depend on `path`.

    :param path: The trained agent's run directory or zip file.
    :param env: The environment to train on. Default: the agent's.
    :param algos: The algorithm names. If empty, the agent's algorithm.
    :param trust: Allow importing the code that the run names, and unpickling a zip file.
    :param vec_normalize: The statistics of a zip file: a path, or "none".
    :return: One base configuration per algorithm.
    :raises InputError: If the run is unfinished, untrusted, or incompatible with an algorithm.
    """
    path = Path(path)
    if path.suffix == ".zip" and not path.is_dir():
        agent_config, model, n_steps = _load_zip_agent(path, env, trust, vec_normalize)
    else:
        path, agent_config, model, n_steps = _load_run_agent(path, env, trust)
    common_fields = {
        "env": env or agent_config.env,
        "preset": agent_config.preset,
        "final_eval_episodes": get_default_eval_episodes(env or agent_config.env),
        "trained_agent": path.resolve().as_posix(),
        "agent_checksum": hash_arrays(model),
        "agent_steps": n_steps,
    }
    agent_settings = agent_config.settings.to_dict(agent_config.algo)
    if callbacks := agent_settings.get("callback"):  # Callback objects are not stored.
        agent_settings["callback"] = [spec for spec in callbacks if not is_callback_object(spec)]
    configs = []
    for name in dict.fromkeys(algos or [agent_config.algo_name]):
        algo, class_setting = _resolve_algo(name)
        if _get_policy_family(algo) != _get_policy_family(agent_config.algo):
            raise InputError(
                f"{name} cannot use the weights of {agent_config.algo}, whose policy has other"
                " layers, such as an LSTM"
            )
        settings = agent_settings
        if name != agent_config.algo_name:
            keys = {*get_setting_keys(algo)} - {"algo_class"}
            settings = {key: agent_settings[key] for key in keys & agent_settings.keys()}
            if algo == agent_config.algo and not agent_config.settings.algo_class:
                settings |= agent_config.settings.algo_kwargs
        fields = {"algo": algo, "settings": settings | class_setting}
        configs.append(validate_model(RunConfig, common_fields | fields))
    return BaseConfigs(configs, {INITIAL: serialize_arrays(model)}, model=model)


def _resolve_algo(name: str) -> tuple[str, dict[str, str]]:
    """Return the built-in algorithm for an `--algo` value, and any `algo_class` setting."""
    if name in ALGORITHMS:
        return name, {}
    if name.isidentifier():
        raise create_unknown_name_error("algorithm", name, ALGORITHMS)
    return find_base_algorithm(name), {"algo_class": name}


def _get_policy_family(algo: str) -> str:
    return "mlp" if algo in NUMPY_ALGORITHMS else algo


def _load_run_agent(
    directory: Path, env: str | None, trust: bool
) -> tuple[Path, RunConfig, Arrays, int]:
    """Return a finished run's path, configuration, final model and total step count."""
    *others, run = find_runs(directory)
    if others or not run.finished:
        raise InputError(f"--trained-agent must be one finished run, got {directory}")
    # `env` replaces the agent's environment, which is then never imported.
    trusted_env = run.config.env if env else None
    require_trust(run.path, run.config, TRAINING_CODE_KEYS, trust, trusted_env)
    return run.path, run.config, load_run_policy(run).model, run.total_timesteps


def _load_zip_agent(
    path: Path, env: str | None, trust: bool, vec_normalize: str | None
) -> tuple[RunConfig, Arrays, int]:
    if not trust:
        raise InputError(
            f"loading {path} unpickles it, which can run arbitrary code. If you trust the file,"
            " pass --trust"
        )
    agent = load_zip_agent(path, vec_normalize)
    fields = {"algo": agent.algo, "env": env or agent.env or DEFAULT_ENV, "preset": path.stem}
    config = validate_model(RunConfig, fields | {"settings": agent.settings})
    return config, agent.parameters, agent.n_timesteps


def merge_env_kwargs(
    overrides: Mapping[str, Any],
    env_kwargs: Mapping[str, Any] | None,
    base_configs: Sequence[RunConfig],
) -> dict[str, Any]:
    """Return `overrides`, with `env_kwargs` merged into those of the base configurations."""
    if not env_kwargs:
        return dict(overrides)
    if "env_kwargs" in overrides:
        raise InputError("env_kwargs is given twice: in --env-kwargs and in --hyperparams")
    preset_kwargs, *others = {config.settings.env_kwargs for config in base_configs}
    if others:
        raise InputError(
            "--env-kwargs requires presets with equal env_kwargs, got"
            f" {[dict(kwargs) for kwargs in (preset_kwargs, *others)]}"
        )
    return {**overrides, "env_kwargs": {**preset_kwargs, **env_kwargs}}
