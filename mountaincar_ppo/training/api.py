"""The `train` and `resume` functions, and the plan execution that they share with train.py."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.envs.registration import EnvSource
from mountaincar_ppo.runs.discovery import StrPath, wrap_write_errors
from mountaincar_ppo.runs.file_utils import lock_directory
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training.dashboard import get_or_start_dashboard
from mountaincar_ppo.training.executor import (
    Executor,
    Progress,
    RunResult,
    open_pool,
    require_finished,
)
from mountaincar_ppo.training.median_curves import write_median_curves
from mountaincar_ppo.training.notebook_progress import NotebookProgress, is_notebook
from mountaincar_ppo.training.planning import Plan, check_stored_runs, plan_resume, plan_training
from mountaincar_ppo.training.run_store import RunStore
from mountaincar_ppo.training.search_runner import SearchResult, SearchRunner


@dataclass
class TrainingResult:
    """The runs and searches of an executed plan."""

    runs: list[Run]  # all runs to rank together
    run_results: list[RunResult] = field(default_factory=list)  # of the runs just trained
    searches: list[SearchResult] = field(default_factory=list)

    @property
    def failures(self) -> list[RunResult]:
        """The results of the runs that did not finish."""
        return [result for result in self.run_results if result.status != "finished"]


def train(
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
    tensorboard: bool = False,
) -> list[Path]:
    """Train one run for each combination of `algo`, `preset`, `sweep` and `seed`.

    The warnings that train.py prints are reported with `warnings.warn`. In a notebook, the
    cell shows the progress.

    :param algo: One or more algorithms: "inhouse", an RL Zoo name such as "sac", or a subclass of
        an SB3 algorithm or its import path. Default: "ppo" and "inhouse"; only "inhouse" with
        `optimize`; the agent's algorithm with `trained_agent`.
    :param preset: One or more preset names. Default: "default".
    :param env: A Gymnasium id, `module:Id`, or an environment class or factory. Default:
        MountainCarContinuous-v0, or the environment of `trained_agent`.
    :param seed: One or more seeds.
    :param n_timesteps: The training budget, rounded up to whole rollouts. Default: the preset's.
    :param hyperparams: Overrides of the preset's settings.
    :param env_kwargs: Arguments of the environment's constructor, added to the preset's.
    :param callback: An SB3 callback, its import path, or a list of those. Each run gets a copy.
        In-house runs train without it.
    :param sweep: A list of values for each setting. With `optimize`, also a range: "0.9..0.999".
    :param optimize: Search `sweep`, or the default search space, with Optuna.
    :param n_trials: The number of trials for `optimize`. Default: 30.
    :param n_trial_seeds: The number of seeds on which the best trials are compared. Twice as
        many held-out seeds then test the best one.
    :param trained_agent: A finished run, or an SB3 `model.zip`, whose settings and model
        initialize the new runs.
    :param vec_normalize: The `VecNormalize` file that belongs to a `model.zip` in `trained_agent`.
    :param trust: Allow importing the code that `trained_agent` names.
    :param conf_file: A presets file, or an RL Zoo file, to use instead of hyperparams.yml.
    :param log_folder: The directory in which to create the run directories.
    :param jobs: The number of concurrent runs. Default: one per core, or 1 with a custom
        environment or wrapper.
    :param eval_freq: The number of steps between evaluations. 0 evaluates only at the end.
        Default: up to ten evaluations per run.
    :param save_freq: The number of steps between model snapshots. Default: no snapshots.
    :param final_eval_episodes: The number of episodes of the final evaluation. Default: 100, or 20
        on a custom environment.
    :param vec_env: "dummy" steps the sub-environments in one process, and "subproc" in several.
        Default: "dummy", except for Gymnasium's Box2D and MuJoCo environments.
    :param scheduler: The address of a Dask scheduler that executes the runs.
    :param tensorboard: Serve `log_folder` on 127.0.0.1 until this process exits, and print the URL.
    :return: The run directories. For a search, those of the best trial and the base
        configuration, on the held-out seeds.
    :raises InputError: If an argument or a file is invalid.
    :raises TrainingError: If a run fails. The other runs finish first.
    """
    arguments = locals()
    del arguments["tensorboard"]
    return _execute_and_warn(plan_training(**arguments), tensorboard)


def resume(
    folder: StrPath,
    *,
    env: str | None = None,
    trust: bool = False,
    callback: Any = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    tensorboard: bool = False,
) -> list[Path]:
    """Finish every unfinished run and search under `folder`, from the last checkpoints.

    :param folder: A run directory, a search directory, or a parent of those.
    :param env: The `module:Id` of the runs' environment, to trust only that module.
    :param trust: Allow importing all the code that the runs name.
    :param callback: The callback objects that were passed to `train`, which are not stored.
    :param jobs: The number of concurrent runs, as in `train`.
    :param scheduler: The address of a Dask scheduler that executes the runs.
    :param tensorboard: Serve `folder` on 127.0.0.1 until this process exits, and print the URL.
    :return: The directories of the resumed runs, and of each search's runs on held-out seeds.
    :raises InputError: If an argument is invalid, or a run cannot be resumed.
    :raises TrainingError: If a run fails. The other runs finish first.
    """
    plan = plan_resume(
        folder, env=env, trust=trust, callback=callback, jobs=jobs, scheduler=scheduler
    )
    return _execute_and_warn(plan, tensorboard)


def execute_plan(
    plan: Plan, progress: Progress, on_idle: Callable[[], None] | None = None
) -> TrainingResult:
    """Create and train the runs of `plan`, and then run its searches.

    :param plan: The validated plan.
    :param progress: Receives the progress events.
    :param on_idle: Called once, while the first runs train.
    :return: The results, including those of failed runs.
    :raises TrainingError: If a search cannot finish.
    """
    with open_pool(plan.jobs, plan.scheduler) as pool:
        executor = Executor(pool, plan.env_checker, progress, plan.callback_objects, on_idle)
        result = TrainingResult(list(plan.stored_runs))
        if plan.new_runs:
            store = RunStore(plan.log_folder, plan.files)
            result.runs += store.create(plan.new_runs)
        executor.animated_runs = select_animated_runs(result.runs)
        result.run_results = _execute_runs(result.runs, executor)
        write_median_curves(result.runs, plan.log_folder)
        for directory, search in plan.searches.items():
            with wrap_write_errors(directory.parent):
                directory.mkdir(exist_ok=True)
            with lock_directory(directory):
                search.save(directory, plan.files, pool.size)
                result.searches.append(SearchRunner(search, directory, executor).run())
                write_median_curves(result.searches[-1].runs, directory)
    return result


def select_animated_runs(runs: Sequence[Run]) -> set[Run]:
    """Return the lowest seed of each preset and algorithm, unless `runs` are a sweep."""
    first_runs: dict[tuple[str, str, str], Run] = {}
    for run in sorted(runs, key=lambda run: run.config.seed):
        config = run.config
        first_run = first_runs.setdefault((config.env, config.preset, config.algo), run)
        if config.settings != first_run.config.settings:
            return set()
    return set(first_runs.values())


def _execute_runs(runs: list[Run], executor: Executor) -> list[RunResult]:
    if unfinished := [run for run in runs if not run.finished]:
        directory = Path(os.path.commonpath([run.path for run in unfinished]))
        executor.progress.on_start(directory, [run.config for run in unfinished])
    return executor.execute(unfinished)


def train_missing_runs(
    configs: list[RunConfig], directory: Path, executor: Executor
) -> tuple[dict[RunConfig, Run], list[str]]:
    """Train the configs that have no reusable finished run under `directory`.

    :param configs: The configs of the required runs.
    :param directory: The log directory.
    :param executor: Trains the runs.
    :return: A finished run for each config, and warnings about those runs.
    :raises TrainingError: If a run fails.
    """
    runs = RunStore(directory).find_or_create(configs)
    messages = check_stored_runs(runs, executor.env_checker)
    n_finished = sum(run.finished for run in runs)
    executor.progress.report_status(
        f"{len(runs)} runs, of which {n_finished} are already finished."
    )
    require_finished(_execute_runs(runs, executor))
    return dict(zip(configs, runs, strict=True)), messages


def _execute_and_warn(plan: Plan, tensorboard: bool) -> list[Path]:
    """Execute `plan` for a Python caller, and return the run directories."""
    _emit_warnings(plan.warnings)
    if tensorboard:
        print(f"TensorBoard: {get_or_start_dashboard(plan.log_folder).url}", flush=True)
    training = execute_plan(plan, NotebookProgress() if is_notebook() else Progress())
    paths = []
    for result in training.run_results:
        _emit_warnings(f"{result.run.path}: {note}" for note in result.new_notes)
        paths.append(result.run.path)
    require_finished(training.run_results)
    for search in training.searches:
        if not search.preset_path:
            _emit_warnings(["The best trial is not significantly better than the base settings."])
        paths += [run.path for run in search.runs]
    return paths


def _emit_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=4)  # the caller of `train` or `resume`
