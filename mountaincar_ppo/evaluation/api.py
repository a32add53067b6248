"""The `evaluate` function, and the evaluation that it shares with evaluate.py."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from mountaincar_ppo.config.run_config import MAX_EVALUATION_EPISODES
from mountaincar_ppo.envs.baselines import create_evaluation_workers
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.envs.policy_evaluation import (
    EVALUATION_SEED,
    EvaluationResult,
    evaluate_policy,
    get_default_eval_episodes,
)
from mountaincar_ppo.envs.registration import EnvSource, resolve_env_id
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.evaluation.export import export_model
from mountaincar_ppo.evaluation.output_files import validate_outputs
from mountaincar_ppo.evaluation.policy_loader import (
    TASK_KEYS,
    EvaluationTarget,
    PolicyLoader,
    parse_checkpoint,
)
from mountaincar_ppo.evaluation.rendering import render_episodes, validate_render_mode
from mountaincar_ppo.reports.html_report import Table
from mountaincar_ppo.reports.summary_tables import create_evaluation_table
from mountaincar_ppo.runs.code_version import UNRECORDED
from mountaincar_ppo.runs.discovery import LATEST, StrPath, get_latest_runs
from mountaincar_ppo.runs.loading import is_different_result
from mountaincar_ppo.runs.run import FINAL, Run
lazy from mountaincar_ppo.evaluation.gif import write_gif
lazy from mountaincar_ppo.evaluation.trace import write_trace

RENDERED_EPISODES = 3


@dataclass(frozen=True)
class EvaluationOptions:
    """The arguments of `evaluate`, which documents them."""

    runs: StrPath | Sequence[StrPath] = ()
    policy: Any = None
    episodes: int | None = None
    seed: int = EVALUATION_SEED
    hyperparams: Mapping[str, Any] | None = None
    stochastic: bool = False
    load_best: bool = False
    load_checkpoint: int | str | None = None
    render: bool = False
    gif: StrPath | None = None
    trace: StrPath | None = None
    export_sb3: StrPath | None = None
    export_onnx: StrPath | None = None
    env: str | None = None
    vec_normalize: StrPath | None = None
    vec_env: str | None = None
    trust: bool = False
    log_folder: StrPath = "logs"

    def __post_init__(self) -> None:
        if self.episodes is not None and not 1 <= self.episodes <= MAX_EVALUATION_EPISODES:
            raise InputError(
                f"--episodes must be from 1 to {MAX_EVALUATION_EPISODES:,}, got {self.episodes}"
            )
        if self.vec_env not in (None, "dummy", "subproc"):
            raise InputError(f"--vec-env must be dummy or subproc, got {self.vec_env!r}")
        if self.seed < 0:
            raise InputError(f"--seed must be non-negative, got {self.seed}")
        if self.load_best and self.load_checkpoint is not None:
            raise InputError("--load-best and --load-checkpoint are mutually exclusive")


@dataclass
class Evaluation:
    """The results of evaluate.py. After an export, only `output_messages` is filled."""

    heading: str = ""
    rows: list[dict[str, Any]] = field(default_factory=list)  # The output of `--json`.
    tables: list[Table] = field(default_factory=list)  # One per task.
    warnings: list[str] = field(default_factory=list)
    output_messages: list[str] = field(default_factory=list)  # One per output file.


def evaluate(
    runs: StrPath | Sequence[StrPath] = (),
    *,
    policy: Any = None,
    episodes: int | None = None,
    seed: int = EVALUATION_SEED,
    hyperparams: Mapping[str, Any] | None = None,
    stochastic: bool = False,
    load_best: bool = False,
    load_checkpoint: int | str | None = None,
    render: bool = False,
    gif: StrPath | None = None,
    trace: StrPath | None = None,
    export_sb3: StrPath | None = None,
    export_onnx: StrPath | None = None,
    env: EnvSource | None = None,
    vec_normalize: StrPath | None = None,
    vec_env: str | None = None,
    trust: bool = False,
    log_folder: StrPath = "logs",
) -> list[dict[str, Any]]:
    """Evaluate policies on the same episodes, or export one, as evaluate.py does.

    A run's notes, and changes to its environment, are reported with `warnings.warn`.

    :param runs: Run directories, their parents, or SB3 zip files. Default: the latest runs.
    :param policy: A function from one observation to one action, or its import path.
    :param episodes: The number of episodes per policy. Default: as in the final
        evaluation, and 3 for `render`.
    :param seed: Episode i is reset with `seed + i`.
    :param hyperparams: Overrides of `step_penalty`, `max_episode_steps`, `env_kwargs` or
        `info_keywords`.
    :param stochastic: Sample actions instead of using deterministic ones.
    :param load_best: Load each run's best model instead of its final one.
    :param load_checkpoint: Load the snapshot at this step, or "all" snapshots.
    :param render: Show episodes in a window.
    :param gif: A `.gif` file for one episode of each policy.
    :param trace: A `.csv` file for the steps of the first policy's first episode.
    :param export_sb3: A directory for one run's `model.zip`. Exporting skips the evaluation.
    :param export_onnx: An `.onnx` file for one run's policy. Exporting skips the evaluation.
    :param env: The id, class or factory of the environment for a zip file or `policy`. For a run,
        it trusts that module.
    :param vec_normalize: A zip file's `VecNormalize` statistics: a path, or "none".
    :param vec_env: "subproc" evaluates on one instance per core, each in its own process.
    :param trust: Allow unpickling a zip file, and importing the code that a run names.
    :param log_folder: The directory in which to find the latest runs.
    :return: One dictionary per policy, as `--json` prints them. After an export, an empty list.
    :raises InputError: If an argument or a file is invalid.
    """
    env = None if env is None else resolve_env_id(env)
    evaluation = run_evaluation(EvaluationOptions(**locals()))
    for message in evaluation.warnings:
        warnings.warn(message, stacklevel=2)
    return evaluation.rows


def run_evaluation(options: EvaluationOptions) -> Evaluation:
    """Validate `options`, then evaluate or export the policies and write the other outputs.

    :param options: The arguments of `evaluate`.
    :return: The results, tables and messages.
    :raises InputError: If an argument or a file is invalid.
    """
    gif, trace, export_sb3, export_onnx = (
        Path(path) if path else None
        for path in (options.gif, options.trace, options.export_sb3, options.export_onnx)
    )
    validate_outputs(gif, trace, export_sb3, export_onnx)
    loader = PolicyLoader(
        overrides=options.hyperparams or {},
        load_best=options.load_best,
        checkpoint=parse_checkpoint(options.load_checkpoint),
        env=options.env,
        vec_normalize=None if options.vec_normalize is None else fspath(options.vec_normalize),
        trust=options.trust,
        env_checker=EnvChecker(),
    )
    targets = _load_targets(options, loader)
    is_export = bool(export_sb3 or export_onnx)
    if not is_export or gif or trace or options.render:
        _validate_targets(targets, options, loader)

    seed, deterministic = options.seed, not options.stochastic
    if is_export:
        evaluation = Evaluation(output_messages=export_model(targets, export_sb3, export_onnx))
    else:
        evaluation = _evaluate_targets(targets, options, loader.env_checker)
    if trace:
        evaluation.output_messages.append(write_trace(trace, targets, seed, deterministic))
    if options.render:
        n_episodes = options.episodes or RENDERED_EPISODES
        for target in targets:
            policy = target.create_policy(seed)
            render_episodes(policy, target.task, n_episodes, seed, deterministic)
    if gif:  # Last, because off-screen rendering would hide the window of `render`.
        evaluation.output_messages.append(write_gif(gif, targets, seed, deterministic))
    return evaluation


def _load_targets(options: EvaluationOptions, loader: PolicyLoader) -> list[EvaluationTarget]:
    """Load the selected policies. The `policy` function comes first."""
    paths = [options.runs] if isinstance(options.runs, str | PathLike) else options.runs
    targets = [target for path in paths for target in loader.load_path(Path(path))]
    if not paths:
        targets = [target for run in _find_default_runs(options) for target in loader.load_run(run)]
    if options.vec_normalize is not None and all(target.run for target in targets):
        raise InputError(f"--vec-normalize {options.vec_normalize} applies only to a .zip model")
    if options.policy is None:
        return targets
    return [*loader.load_function(options.policy, targets), *targets]


def _find_default_runs(options: EvaluationOptions) -> list[Run]:
    """Return the latest runs. With a `policy` function, they are optional and filtered by `env`."""
    log_folder = Path(options.log_folder)
    if options.policy is None:
        return get_latest_runs(log_folder)
    if not (log_folder / LATEST).exists():
        return []
    return [run for run in get_latest_runs(log_folder) if options.env in (None, run.config.env)]


def _validate_targets(
    targets: Sequence[EvaluationTarget], options: EvaluationOptions, loader: PolicyLoader
) -> None:
    """Check that every policy can run on its task, and that the task can be rendered if needed."""
    for target in targets:
        loader.check_run_spaces(target)
    for task in dict.fromkeys(target.task for target in targets):
        if options.render:
            validate_render_mode(task, "human")
        if options.gif:
            validate_render_mode(task, "rgb_array")


def _evaluate_targets(
    targets: Sequence[EvaluationTarget], options: EvaluationOptions, env_checker: EnvChecker
) -> Evaluation:
    n_episodes = options.episodes or _get_default_episode_count(targets)
    deterministic = not options.stochastic
    evaluation = Evaluation(_format_heading(n_episodes, options))
    results_by_task: defaultdict[Task, list[tuple[str, EvaluationResult]]] = defaultdict(list)
    final_results: dict[Run, EvaluationResult | None] = {}
    for target in targets:
        task = target.task
        result = _evaluate_target(target, n_episodes, options)
        row = target.identity | {key: getattr(task, key) for key in TASK_KEYS}
        evaluation.rows.append(row | {"deterministic": deterministic, **result.to_row()})
        if not env_checker.check(task).wrappers_modify_env:
            task = task.with_evaluation_wrappers(())
        results_by_task[task].append((target.label, result))
        if target.run:
            is_same_episodes = (n_episodes, options.seed) == (
                target.run.n_eval_episodes,
                EVALUATION_SEED,
            )
            is_comparable = is_same_episodes and deterministic and target.model_file == FINAL
            final_results[target.run] = result if is_comparable else None
    for task, labeled_results in results_by_task.items():
        evaluation.tables.append(create_evaluation_table(task.describe(), labeled_results))
    for run, final_result in final_results.items():
        if run.finished and not options.hyperparams:
            evaluation.warnings.extend(_iter_run_warnings(run, final_result))
    return evaluation


def _format_heading(n_episodes: int, options: EvaluationOptions) -> str:
    sentences = [f"Mean ± standard deviation over {n_episodes} episodes."]
    if options.load_best:
        sentences.append("Each run's best model is evaluated.")
    if options.stochastic:
        sentences.append("Actions are stochastic, as in training.")
    return " ".join(sentences)


def _get_default_episode_count(targets: Sequence[EvaluationTarget]) -> int:
    """Return the length of the longest final evaluation or, without runs, the usual default."""
    counts = [target.run.n_eval_episodes for target in targets if target.run]
    return max(counts or [get_default_eval_episodes(target.task.env) for target in targets])


def _evaluate_target(
    target: EvaluationTarget, n_episodes: int, options: EvaluationOptions
) -> EvaluationResult:
    with create_evaluation_workers(target.task, options.vec_env) as workers:
        return evaluate_policy(
            target.create_policy(options.seed),
            target.task,
            n_episodes,
            options.seed,
            not options.stochastic,
            workers,
            target.info_keywords,
            sequential=target.is_function,  # A function may keep state, as a PID controller does.
        )


def _iter_run_warnings(run: Run, result: EvaluationResult | None) -> Iterator[str]:
    """Yield the warnings about `run`. `result` is None unless it repeats the stored evaluation."""
    stored = run.summary.eval
    changed_files = []
    if UNRECORDED not in run.code_version.training:
        names = run.code_version.list_changed_files(run.config)
        changed_files = [name for name in names if not name.endswith("/")]  # not the trainer
    if result and (changed_files or is_different_result(result, stored)):
        yield (
            f"{run.path} now has a mean return of {result.shaped_return:.2f}, but"
            f" {stored.shaped_return:.2f} is stored."
        )
    if changed_files:
        yield f"Changed since {run.path} was trained: {', '.join(changed_files):.300}."
    for note in run.read_notes():
        yield f"{run.path}: {note}"
