"""`compare.py script`: run the checks, then compare the script with the baseline trainers."""

import re
from collections.abc import Sequence
from pathlib import Path

import gymnasium as gym

from mountaincar_ppo.config.run_config import MAX_SEED
from mountaincar_ppo.errors import InputError, format_error
from mountaincar_ppo.runs.discovery import StrPath
from mountaincar_ppo.script_checker.baseline_comparison import (
    compare_with_baselines,
    plan_baselines,
)
from mountaincar_ppo.script_checker.checks import CHECKS, gym_api
from mountaincar_ppo.script_checker.instrumentation import sandbox
from mountaincar_ppo.script_checker.instrumentation.env_hooks import resolve_env_id
from mountaincar_ppo.script_checker.instrumentation.notebook import iter_code_cells
from mountaincar_ppo.script_checker.profiling import ScriptProfile, profile_script
from mountaincar_ppo.script_checker.results import ScriptProgress, ScriptResult
from mountaincar_ppo.script_checker.runner import ScriptError, ScriptRunner
from mountaincar_ppo.training.custom_code_checks import create_env_checker
from mountaincar_ppo.training.executor import Executor, open_pool
from mountaincar_ppo.training.planning import to_list
from mountaincar_ppo.training.run_configs import check_run_count

QUOTED_ENV_ID = re.compile(r"""^[^#\n]*?["'](\w+-v\d+)["']""", re.MULTILINE)


def check_script(
    script: StrPath,
    arguments: Sequence[str] = (),
    *,
    env: str | None = None,
    checks_only: bool = False,
    seed: int | Sequence[int] = 0,
    preset: str = "default",
    n_timesteps: int | None = None,
    log_folder: StrPath = "logs",
    jobs: int | None = None,
    progress: ScriptProgress | None = None,
) -> ScriptResult:
    """Check a PPO script for common bugs, then compare it with SB3 PPO and the in-house PPO.

    The script is executed with the caller's permissions.

    :param script: Path of a Python file or a notebook.
    :param arguments: The script's command-line arguments.
    :param env: The environment id to check, if the script trains on several.
    :param checks_only: Skip the comparison, and write no file.
    :param seed: The seeds of the comparison. The checks start from the first.
    :param preset: The preset of the baseline trainers.
    :param n_timesteps: Overrides the preset's budget, for the script and the baselines.
    :param log_folder: The directory in which runs are stored.
    :param jobs: The number of parallel processes; one per core by default.
    :param progress: Receives progress events.
    :return: The status and evidence of each check, and the result of the comparison.
    :raises InputError: If an argument is invalid, or the script cannot be run.
    """
    path = Path(script)
    seeds = list(dict.fromkeys(to_list(seed)))
    progress = progress or ScriptProgress()
    if not path.is_file():
        raise InputError(f"script {path} is not a Python file or a notebook")
    notebook_env_ids = _find_notebook_env_ids(path)
    check_run_count(len(seeds))
    if invalid_seeds := [value for value in seeds if not 0 <= value <= MAX_SEED]:
        raise InputError(f"--seed must be between 0 and {MAX_SEED:,}, got {invalid_seeds[0]}")

    with open_pool(jobs) as pool:
        runner = ScriptRunner(path, [*map(str, arguments)], pool, progress.on_steps)
        runner.update_options(env_id=env)
        executor = Executor(pool, create_env_checker(), progress)
        progress.on_stage_start(f"Starting {path.name}")
        try:
            profile = profile_script(runner, int(seeds[0]))
        except ScriptError as error:
            raise InputError(f"{path} {error}") from None
        baselines = []
        if not checks_only:
            baselines = plan_baselines(profile, preset, seeds, n_timesteps, executor.env_checker)

        result = ScriptResult(str(path), profile.env.id)
        result.remarks += _format_warnings(profile, notebook_env_ids)
        api_checks = [gym_api.GYM_API] if gym_api.has_api_mismatch(profile) else []
        for check in (*api_checks, *CHECKS.values()):
            progress.on_stage_start(f"Checking {check.name}")
            check_result = check.run(profile)
            result.checks[check.name], result.evidence[check.name] = check_result
            progress.on_check_end(check, check_result)
        if baselines:
            progress.on_stage_start(f"Training {path.name} on {profile.env.id}")
            compare_with_baselines(profile, baselines, Path(log_folder), executor, result)
    return result


def _find_notebook_env_ids(path: Path) -> list[str]:
    """Return the registered environment ids quoted in a notebook's code; none for a script."""
    if path.suffix != ".ipynb":
        return []
    try:
        source = "\n".join(source for _, source in iter_code_cells(path))
    except Exception as error:
        raise InputError(f"{path} is not a notebook: {format_error(error):.200}") from None
    return [name for name in QUOTED_ENV_ID.findall(source) if resolve_env_id(name) in gym.registry]


def _format_warnings(profile: ScriptProfile, notebook_env_ids: list[str]) -> list[str]:
    """Describe each adaptation that was needed to run the script."""
    trace, options = profile.trace, profile.runner.options
    warnings = []
    if trace.imports_gym:
        n_values = "five" if options.api.step_returns_five else "four"
        warnings.append(f"Gymnasium replaced `gym`, with {n_values} values from `step`.")
    for deprecated, replacement in trace.substitutions.items():
        warnings.append(f"{replacement} replaced {deprecated}, which Gymnasium no longer supports.")
    if options.force_cpu:
        warnings.append("The script requests a GPU, and ran on the CPU.")
    if options.replace_seeds:
        warnings.append("The script's seeds were replaced, because its runs were not reproducible.")
    if trace.requested_window:
        warnings.append('The script requests render_mode="human", and ran without rendering.')

    other_ids = {resolve_env_id(name): name for name in (*trace.env_ids, *notebook_env_ids)}
    other_ids.pop(profile.env.id)
    if other_ids:
        names = ", ".join(other_ids.values())
        warnings.append(f"The checks ran on {profile.env.id}. To run them on {names}, pass --env.")
    if (abi := sandbox.get_landlock_abi()) < sandbox.TRUNCATE_ABI:
        cause = f"This kernel has Landlock ABI {abi}" if abi else "Landlock is unavailable"
        warnings.append(
            f"{cause}, so native code and subprocesses were able to"
            f" {'truncate' if abi else 'modify'} files outside the sandbox."
        )
    return warnings
