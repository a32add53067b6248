"""Checking the user's code before any run is created, in a process that exits afterwards.

The calling process never imports that code, so it holds none of its files or connections.
"""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from mountaincar_ppo.config.algorithms import SB3_PPO
from mountaincar_ppo.config.presets import DEFAULT_ENV
from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.settings import validate_model
from mountaincar_ppo.envs.baselines import check_info_keywords
from mountaincar_ppo.envs.caller_context import Definitions, ProcessState
from mountaincar_ppo.envs.env_checker import (
    EnvChecker,
    EnvProperties,
    check_env,
    check_instances_are_independent,
)
from mountaincar_ppo.envs.import_utils import require_registered
from mountaincar_ppo.envs.spaces import Spaces
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError, TrainingError, format_error
from mountaincar_ppo.training.pool import Job, JobResult, LocalPool
from mountaincar_ppo.training.worker import run_in_worker
lazy from mountaincar_ppo.sb3 import arguments as sb3_arguments
lazy from mountaincar_ppo.sb3.custom_callbacks import CustomCallbackList
lazy from mountaincar_ppo.sb3.model_builder import check_model


def create_env_checker() -> EnvChecker:
    """Return an `EnvChecker` that runs a custom environment in a separate process."""

    def check_task(task: Task) -> EnvProperties:
        return _call_isolated(partial(check_env, task), task) if task.is_custom else check_env(task)

    return EnvChecker(check_task)


def find_base_algorithm(class_path: str) -> str:
    """Return the `--algo` name of the SB3 class that a custom algorithm derives from."""
    fields = {"algo": SB3_PPO, "env": DEFAULT_ENV, "preset": "default"}
    config = validate_model(RunConfig, fields | {"settings": {"algo_class": class_path}})
    function = partial(_find_base_algorithm, class_path)
    return str(_call_isolated(function, Task.from_config(config), config))


def check_custom_code(
    configs: Iterable[RunConfig], callback_objects: bytes, env_checker: EnvChecker
) -> None:
    """Check the callbacks, SB3 arguments, `info_keywords` and `n_envs` of these runs.

    :raises InputError: If one of them is invalid.
    """
    checks: dict[tuple[Any, ...], tuple[Task, RunConfig | None]] = {}
    model_configs: dict[tuple[Any, ...], dict[tuple[Any, ...], RunConfig]] = {}
    for config in configs:
        settings = config.settings
        task = Task.from_config(config)
        if settings.callback:
            checks[_create_callbacks, settings.callback, callback_objects] = task, config
        is_customized = settings.algo_class or settings.algo_kwargs or settings.policy_kwargs
        if settings.is_generic or is_customized:
            model_configs.setdefault((task, config.class_specs), {})[config.algo, settings] = config
        if settings.info_keywords:
            checks[check_info_keywords, task, settings.info_keywords] = task, None
        if not task.is_builtin_env and settings.n_envs > 1 and config.vec_env != "subproc":
            checks[check_instances_are_independent, task] = task, None
    for (task, _), variants in model_configs.items():  # One worker, which imports torch once.
        group = list(variants.values())
        spaces = env_checker.check(task).spaces
        _call_isolated(partial(_check_models, group, spaces), task, group[0])
    for (function, *arguments), (task, sb3_config) in checks.items():
        if task.is_custom or sb3_config:
            _call_isolated(partial(function, *arguments), task, sb3_config)
        else:
            function(*arguments)


def _find_base_algorithm(class_path: str) -> str:
    """Import torch only in the worker, unlike a `partial` of the function that this calls."""
    return sb3_arguments.find_base_algorithm(class_path)


def _check_models(configs: list[RunConfig], spaces: Spaces) -> None:
    for config in configs:
        check_model(config.algo, config.settings, spaces)


def _create_callbacks(class_specs: tuple[Any, ...], callback_objects: bytes) -> None:
    with tempfile.TemporaryDirectory() as directory:
        CustomCallbackList(class_specs, Path(directory), callback_objects)


def _call_isolated[Result](
    function: Callable[[], Result], task: Task, sb3_config: RunConfig | None = None
) -> Result:
    class_specs = sb3_config.class_specs if sb3_config else task.env_wrapper
    definitions = Definitions.capture(task.env, class_specs)
    call = partial(_catch_errors, function, task.env, definitions)
    job = Job(partial(run_in_worker, call, sb3_config, ProcessState.capture()))
    job.needs_clean_worker = True
    job.imports_torch = sb3_config is not None
    results: list[JobResult] = []
    with closing(LocalPool(1)) as pool:
        pool.run([job], lambda _, result: results.append(result))
    value, exit_reason, _ = results[0]
    if exit_reason:
        raise InputError(f"{task.env}: the process that checked it died ({exit_reason})")
    if isinstance(value, Exception):
        raise value
    return value  # type: ignore[no-any-return]


def _catch_errors(function: Callable[[], Any], env_id: str, definitions: Definitions) -> Any:
    """Return the result of `function`, or its error as a picklable exception."""
    try:
        definitions.load()
        require_registered(env_id)
        return function()
    except Exception as error:
        error_class = TrainingError if isinstance(error, TrainingError) else InputError
        return error_class(format_error(error))
