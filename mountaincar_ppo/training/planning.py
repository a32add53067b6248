"""Validation of the arguments of `train` and `resume` into a `Plan`, before any run is created."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

from mountaincar_ppo.config.algorithms import INHOUSE_PPO, PPO_ALGORITHMS
from mountaincar_ppo.config.presets import DEFAULT_ENV, Presets
from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.search_space import Sweep, expand_grid, parse_sweep
from mountaincar_ppo.config.values import get_import_path
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.envs.registration import EnvSource, resolve_env_id
from mountaincar_ppo.envs.spaces import HUGE_BOUND
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.processes import count_cores
from mountaincar_ppo.runs.discovery import (
    TRIALS,
    StrPath,
    find_runs,
    list_runs,
    list_unfinished_searches,
)
from mountaincar_ppo.runs.run import CHECKPOINT, Run
from mountaincar_ppo.runs.trust import TRAINING_CODE_KEYS, list_untrusted_imports, require_trust
from mountaincar_ppo.training.base_configs import (
    load_agent_configs,
    load_preset_configs,
    merge_env_kwargs,
)
from mountaincar_ppo.training.callback_serialization import serialize_callbacks
from mountaincar_ppo.training.custom_code_checks import check_custom_code, create_env_checker
from mountaincar_ppo.training.executor import check_jobs
from mountaincar_ppo.training.run_configs import check_feasible, plan_runs
from mountaincar_ppo.training.search_config import Search

# Estimates that determine only whether a flag is suggested.
MIN_SAVED_SECONDS = 10
SB3_SECONDS_PER_STEP = 3e-4
MIN_SUBPROC_STEP_SECONDS = 1e-4


@dataclass
class Plan:
    """The runs and searches to execute, and the messages to show before they start."""

    log_folder: Path
    jobs: int | None = None
    scheduler: str | None = None
    new_runs: list[RunConfig] = field(default_factory=list)
    stored_runs: list[Run] = field(default_factory=list)  # to resume, or only to rank
    searches: dict[Path, Search] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # for each new run directory
    callback_objects: bytes = b""
    presets: Presets | None = None
    warnings: list[str] = field(default_factory=list)  # about the validity of the results
    hints: list[str] = field(default_factory=list)  # about flags that would save time
    env_checker: EnvChecker = field(default_factory=create_env_checker)


def plan_training(
    algo: str | type | Sequence[str | type] | None = None,
    preset: str | Sequence[str] | None = None,
    env: EnvSource | None = None,
    seed: int | Sequence[int] = 0,
    *,
    n_timesteps: int | None = None,
    hyperparams: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    callback: Any = None,
    sweep: Mapping[str, Any] | None = None,
    optimize: bool = False,
    n_trials: int | None = None,
    n_trial_seeds: int | None = None,
    trained_agent: StrPath | None = None,
    vec_normalize: StrPath | None = None,
    trust: bool = False,
    conf_file: StrPath | None = None,
    log_folder: StrPath = "logs",
    jobs: int | None = None,
    eval_freq: int | None = None,
    save_freq: int | None = None,
    final_eval_episodes: int | None = None,
    vec_env: str | None = None,
    scheduler: str | None = None,
) -> Plan:
    """Validate the arguments of `train`, which documents them, and return the plan."""
    overrides = dict(hyperparams or {})
    search_space = {} if sweep is None else parse_sweep(sweep)
    _validate_unique_keys(overrides, search_space, n_timesteps, optimize)
    check_jobs(jobs)
    if n_trials is not None and not optimize:
        raise InputError(f"--n-trials {n_trials} needs --optimize")
    if n_trial_seeds is not None and not optimize:
        raise InputError(f"--n-trial-seeds {n_trial_seeds} needs --optimize")
    if vec_normalize is not None and not str(trained_agent).endswith(".zip"):
        raise InputError(f"--vec-normalize {vec_normalize} needs a .zip file as --trained-agent")
    if save_freq is not None and optimize:
        raise InputError(
            f"--save-freq {save_freq} cannot be combined with --optimize, which saves no snapshots"
        )

    env = None if env is None else resolve_env_id(env)
    algos = [name if isinstance(name, str) else get_import_path(name) for name in to_list(algo)]
    if trained_agent is None:
        algos = algos or ([INHOUSE_PPO] if optimize else list(PPO_ALGORITHMS))
        base_configs = load_preset_configs(
            env or DEFAULT_ENV, to_list(preset, ["default"]), algos, conf_file
        )
    elif preset or conf_file:
        raise InputError(
            "--trained-agent cannot be combined with --preset or --conf-file; override its"
            " settings with --hyperparams"
        )
    else:
        statistics = None if vec_normalize is None else str(vec_normalize)
        base_configs = load_agent_configs(trained_agent, env, algos, trust, statistics)
    base_configs = base_configs.with_budget(n_timesteps)
    base_configs = base_configs.with_options(
        final_eval_episodes=final_eval_episodes, vec_env=vec_env
    )
    seeds = to_list(seed)
    overrides = merge_env_kwargs(overrides, env_kwargs, base_configs.configs)

    plan = Plan(
        Path(log_folder), jobs, scheduler, files=base_configs.files, presets=base_configs.presets
    )
    env_checker = plan.env_checker
    if callback is not None or "callback" in overrides:
        names, plan.callback_objects = serialize_callbacks(overrides.get("callback"), callback)
        overrides["callback"] = names
    if optimize:
        if plan.callback_objects:
            raise InputError(
                "with optimize, callback must be an import path: a search cannot store an object"
            )
        search = Search.from_arguments(
            base_configs,
            search_space,
            overrides,
            seeds,
            n_trials,
            eval_freq,
            env_checker,
            n_trial_seeds,
        )
        plan.searches[search.find_directory(plan.log_folder)] = search
        configs = search.create_configs([{}], seeds[:1], env_checker)
    else:
        variants = [params | overrides for params in expand_grid(search_space)]
        configs = plan_runs(
            base_configs.configs, variants, seeds, env_checker, eval_freq, save_freq
        )
        plan.new_runs = configs
        base_configs.check_spaces(configs, env_checker)
    check_custom_code(configs, plan.callback_objects, env_checker)
    plan.warnings = list_env_warnings(configs, env_checker)
    if not scheduler:
        n_repeats = search.max_runs if optimize else 1
        plan.hints = list(_suggest_parallelism(configs, n_repeats, jobs, env_checker))
    return plan


def list_env_warnings(configs: Sequence[RunConfig], env_checker: EnvChecker) -> list[str]:
    """Return the distinct warnings about the environments of `configs`."""
    messages = set()
    for config in configs:
        properties = env_checker.check(Task.from_config(config))
        messages.update(properties.format_warnings(config.env))
        if properties.spaces.has_huge_bounds and not config.settings.rescale_actions:
            messages.add(
                f"{config.env} has an action bound beyond ±{HUGE_BOUND:g}, which is treated as"
                " infinity, so actions are not rescaled. If the bound is real, add --hyperparams"
                " rescale_actions:true."
            )
    return sorted(messages)


def _suggest_parallelism(
    configs: Sequence[RunConfig], n_repeats: int, jobs: int | None, env_checker: EnvChecker
) -> Iterator[str]:
    """Name the flags that would save at least `MIN_SAVED_SECONDS` on a custom environment."""
    n_cores = count_cores()
    custom_configs = [config for config in configs if Task.from_config(config).is_custom]
    if n_cores == 1 or not custom_configs:
        return
    step_seconds = env_checker.check(Task.from_config(custom_configs[0])).seconds_per_step
    durations = n_repeats * [
        config.settings.total_steps
        * (step_seconds + (0 if config.algorithm.is_inhouse else SB3_SECONDS_PER_STEP))
        for config in custom_configs
    ]
    parallel_seconds = max(*durations, sum(durations) / n_cores)
    if jobs is None and sum(durations) - parallel_seconds > MIN_SAVED_SECONDS:
        yield (
            "Runs on a custom environment train one at a time. If its instances are independent,"
            f" --jobs {n_cores} is faster."
        )
        return
    env_seconds = step_seconds * max(config.settings.total_steps for config in custom_configs)
    is_slow = step_seconds > MIN_SUBPROC_STEP_SECONDS and env_seconds > 2 * MIN_SAVED_SECONDS
    if is_slow and not jobs and custom_configs[0].vec_env is None:
        yield (
            f"One step takes {1000 * step_seconds:.2g} ms. If the environment's instances are"
            " independent, --vec-env subproc with n_envs above 1 is faster."
        )


def list_task_settings(config: RunConfig) -> list[str]:
    """Return the settings that define the task of `config`, formatted for display."""
    return Task.from_config(config).list_settings()


def to_list(value: Any, default: Sequence[Any] = ()) -> Sequence[Any]:
    """Wrap a string or an integer in a list. Return `default` for None."""
    if value is None:
        return default
    return [value] if isinstance(value, str | Integral | type) else value


def _validate_unique_keys(
    overrides: Mapping[str, Any], search_space: Sweep, n_timesteps: int | None, optimize: bool
) -> None:
    keys = list(overrides)
    for key in search_space:
        # A search may vary an overridden setting: the override is its base value.
        if not (optimize and key in overrides):
            keys.append(key)
    if n_timesteps is not None:
        keys.append("n_timesteps")
    for key in keys:
        if keys.count(key) > 1:
            raise InputError(f"{key} is given twice; keep one of -n, --hyperparams and --sweep")


def plan_resume(
    folder: StrPath,
    *,
    env: str | None = None,
    trust: bool = False,
    callback: Any = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Plan:
    """Validate the arguments of `resume`, and return the plan. One invalid run rejects it."""
    check_jobs(jobs)
    plan = Plan(Path(folder), jobs, scheduler)
    plan.searches = {path: Search.load(path) for path in list_unfinished_searches(plan.log_folder)}
    stored_runs = list_runs(plan.log_folder) if plan.searches else find_runs(plan.log_folder)
    runs = [run for run in stored_runs if not any(map(run.path.is_relative_to, plan.searches))]
    unfinished = [run for run in runs if not run.finished]

    for run in unfinished:
        require_trust(run.path, run.config, TRAINING_CODE_KEYS, trust, env)
    for path, search in plan.searches.items():
        for config in search.get_unchecked_configs():
            require_trust(path, config, TRAINING_CODE_KEYS, trust, env)
        for run in list_runs(path / TRIALS):
            require_trust(run.path, run.config, TRAINING_CODE_KEYS, trust, env)

    _, plan.callback_objects = serialize_callbacks(callback)
    plan.warnings = check_stored_runs(unfinished, plan.env_checker)
    check_custom_code([run.config for run in unfinished], plan.callback_objects, plan.env_checker)

    # Include the finished runs of the same commands, so that a sweep is ranked as a whole.
    commands = {run.command for run in unfinished}
    for run in runs:
        if not run.finished or (commands and _is_from_same_command(run, commands, trust, env)):
            plan.stored_runs.append(run)
    return plan


def check_stored_runs(runs: Sequence[Run], env_checker: EnvChecker) -> list[str]:
    """Return warnings about stored runs, or raise `InputError` if one cannot be resumed."""
    messages = []
    for run in runs:
        if not run.finished:
            _check_resumable(run, env_checker)
        elif changes := run.format_version_changes():
            messages.append(f"Reused from other versions, so it may not be exact: {changes}.")
    unfinished = [run.config for run in runs if not run.finished]
    return [*dict.fromkeys(messages), *list_env_warnings(unfinished, env_checker)]


def _check_resumable(run: Run, env_checker: EnvChecker) -> None:
    check_feasible(run.config, env_checker.check(Task.from_config(run.config)).spaces)
    with run.lock():
        if (run.path / CHECKPOINT).exists():
            run.read_checkpoint()


def _is_from_same_command(run: Run, commands: set[str], trust: bool, env: str | None) -> bool:
    try:
        is_trusted = trust or not list_untrusted_imports(run.config, TRAINING_CODE_KEYS, env)
        return run.command in commands and is_trusted and bool(run.summary)
    except InputError:  # Skip a corrupt run, so that the others can be resumed.
        return False
