"""Train a script on its real environment, and compare it with SB3 PPO and the in-house PPO."""

import shutil
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from mountaincar_ppo.config.algorithms import PPO_ALGORITHMS
from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.settings import validate_model
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.envs.policy_evaluation import Episode
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.reports.diagnostics import get_preset_timesteps
from mountaincar_ppo.reports.grouping import SeedGroup, group_runs
from mountaincar_ppo.reports.script_results import (
    ScriptGroup,
    diagnose_script,
    group_scripts,
    summarize_final_window,
)
from mountaincar_ppo.runs.discovery import create_script_runs
from mountaincar_ppo.runs.file_utils import write_atomically
from mountaincar_ppo.runs.logger import RunLogger
from mountaincar_ppo.runs.run import ERROR
from mountaincar_ppo.runs.script_runs import ScriptRun, ScriptRunConfig
from mountaincar_ppo.runs.tensorboard import encode_layout_event
from mountaincar_ppo.script_checker.instrumentation.main import OUTPUT_FILE
from mountaincar_ppo.script_checker.probe_envs import ProbeRunConfig, RealEnvSpec
from mountaincar_ppo.script_checker.profiling import ScriptProfile
from mountaincar_ppo.script_checker.results import ScriptResult
from mountaincar_ppo.script_checker.runner import ScriptJob, ScriptRunner
from mountaincar_ppo.script_checker.trace import CallSite, Trace
from mountaincar_ppo.training.api import train_missing_runs
from mountaincar_ppo.training.base_configs import load_preset_configs, merge_env_kwargs
from mountaincar_ppo.training.executor import Executor
from mountaincar_ppo.training.run_configs import plan_runs


def plan_baselines(
    profile: ScriptProfile,
    preset: str,
    seeds: Sequence[int],
    n_timesteps: int | None,
    env_checker: EnvChecker,
) -> list[RunConfig]:
    """Return a config for each baseline trainer and seed, on the script's environment.

    :raises InputError: If `preset` cannot be used with that environment.
    """
    try:
        base_configs = (
            load_preset_configs(profile.env.id, [preset], PPO_ALGORITHMS)
            .with_budget(n_timesteps)
            .configs
        )
        overrides = merge_env_kwargs({}, profile.env.kwargs, base_configs)
        return plan_runs(base_configs, [overrides], seeds, env_checker)
    except InputError as error:
        raise InputError(f"{error}. To skip the comparison, pass --checks-only") from None


def compare_with_baselines(
    profile: ScriptProfile,
    baselines: list[RunConfig],
    log_folder: Path,
    executor: Executor,
    result: ScriptResult,
) -> None:
    """Train the script on each seed of `baselines`, then the baselines, and update `result`."""
    runner, budget = profile.runner, baselines[0].settings.total_steps
    task = Task.from_preset(baselines[0])
    runs = create_script_runs(log_folder, _create_records(profile, baselines))
    env_spec = RealEnvSpec(profile.training_sites, task.step_penalty)
    traces = _train_script(runner, runs, env_spec, budget)

    result.runs = [run.path for run in runs]
    result.remarks += _format_warnings(profile, list(traces.values()), budget)
    for run in runs:
        if error := traces[run].error:
            result.failures.append(f"{run.path}: {run.config.script} {error}")
    if len(result.failures) == len(runs):
        return

    baseline_runs, warnings = train_missing_runs(baselines, log_folder, executor)
    result.remarks += warnings
    groups: dict[str, SeedGroup | ScriptGroup] = dict(group_scripts(runs)[task])
    groups |= {group.label: group for group in group_runs(baseline_runs.values())}
    result.late_episodes = summarize_final_window(task, groups)
    finished_runs = [run for run in runs if not traces[run].error]
    result.learned, result.diagnosis = diagnose_script(
        finished_runs, profile.trace.normalizes_observations, get_preset_timesteps(baselines[0])
    )


def _create_records(profile: ScriptProfile, baselines: list[RunConfig]) -> list[ScriptRunConfig]:
    fields = Task.from_preset(baselines[0])._asdict() | {
        "script": profile.runner.script.name,
        "arguments": profile.runner.arguments,
        "checksum": f"{zlib.crc32(profile.runner.script.read_bytes()):08x}",
        "preset": baselines[0].preset,
        "own_time_limit": profile.training_sites[0].time_limit,
    }
    seeds = dict.fromkeys(config.seed for config in baselines)
    return [validate_model(ScriptRunConfig, fields | {"seed": seed}) for seed in seeds]


def _train_script(
    runner: ScriptRunner, runs: list[ScriptRun], env_spec: RealEnvSpec, budget: int
) -> dict[ScriptRun, Trace]:
    """Execute `runs`, and log each episode to its run directory as it arrives."""
    runs_by_job = {
        ScriptJob(runner, ProbeRunConfig(env_spec, run.config.seed, budget)): run for run in runs
    }
    loggers: dict[ScriptRun, RunLogger] = {}
    traces = {}

    def get_logger(run: ScriptRun) -> RunLogger:
        if run not in loggers:  # Opened lazily, to stay under the limit on open files.
            loggers[run] = stack.enter_context(RunLogger(run.path, encode_layout_event()))
        return loggers[run]

    def log_episode(run: ScriptRun, step: int, episode: Episode) -> None:
        get_logger(run).log_episode(step, episode)

    def finish_run(job: ScriptJob, trace: Trace) -> None:
        run = runs_by_job[job]
        traces[run] = trace
        with get_logger(run) as logger:
            logger.sync()
        shutil.copyfile(job.output_path, run.path / OUTPUT_FILE)
        if trace.error:
            write_atomically(run.path / ERROR, f"{trace.error}\n".encode())
        else:
            run.finish(trace.n_steps)

    for job, run in runs_by_job.items():
        job.on_episode = partial(log_episode, run)
    with ExitStack() as stack:
        runner.run_jobs(list(runs_by_job), finish_run)
    return traces


def _format_warnings(profile: ScriptProfile, traces: Sequence[Trace], budget: int) -> list[str]:
    script_name = profile.runner.script.name
    warnings = ["The script ran in a temporary directory, so the files it saved were discarded."]
    if profile.inconclusive_reason:
        location = _format_call_site(script_name, profile.training_sites[0].site)
        warnings.append(f"Assumed to be training, unconfirmed by a probe: episodes at {location}.")
    for trace in traces:
        if trace.error:
            continue
        if not trace.exited_normally:
            warnings.append(f"The script was stopped at {budget:,} steps; -n changes the budget.")
        for site in _find_evaluation_sites(profile, trace):
            location = _format_call_site(script_name, site)
            warnings.append(f"Excluded as evaluation: episodes at {location}.")
    return list(dict.fromkeys(warnings))


def _find_evaluation_sites(profile: ScriptProfile, trace: Trace) -> list[CallSite]:
    training_sites = {training.site: training for training in profile.training_sites}
    sites = [
        episode.site
        for episode in trace.episodes
        if episode.site not in training_sites or training_sites[episode.site].is_evaluation(episode)
    ]
    return list(dict.fromkeys(sites))


def _format_call_site(script_name: str, site: CallSite) -> str:
    script_frames = [frame for frame in site.step_stack if frame.startswith(script_name)]
    return " from ".join(script_frames or site.step_stack[:1])
