"""The summary of trained runs: diagnoses, rankings, success counts and learning curves."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.envs.baselines import get_builtin_baseline
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.reports.diagnostics import diagnose_run, find_collapse
from mountaincar_ppo.reports.grouping import SeedGroup, group_runs
from mountaincar_ppo.reports.html_report import Report, Table
from mountaincar_ppo.reports.ranking import Ranking, rank_groups
from mountaincar_ppo.reports.run_warnings import format_run_paths, list_group_warnings
from mountaincar_ppo.reports.success_criteria import is_better_than_random, is_solved
from mountaincar_ppo.reports.summary_tables import create_runs_table
from mountaincar_ppo.runs.discovery import StrPath
from mountaincar_ppo.runs.file_utils import create_numbered_file
from mountaincar_ppo.runs.run import Run
lazy from mountaincar_ppo.reports.plots import Palette, plot_learning_curves

MAX_DIAGNOSES = 6
CURVES = "learning_curves.png"


@dataclass
class TrainingSummary:
    """The summary that train.py prints after training.

    :param n_runs: The number of runs, including unfinished and failed ones.
    :param diagnoses: A diagnosis for each variant with a run that did not learn.
    :param tables: One table of results per task.
    :param verdict: How many runs are better than the random policy, and how many solve the task.
    :param remarks: Warnings about the comparison.
    :param rankings: The rankings that contain a finished run.
    """

    n_runs: int
    diagnoses: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    verdict: str = ""
    remarks: list[str] = field(default_factory=list)
    rankings: list[Ranking] = field(default_factory=list)

    @property
    def best_run(self) -> Run | None:
        """The median run of the best variant, or None if no run has finished."""
        return self.rankings[0].groups[0].median_run if self.rankings else None

    @property
    def is_renderable(self) -> bool:
        """Whether the environment is Gymnasium's. Checking a custom one would run its code."""
        return bool(self.rankings) and self.rankings[0].task.is_builtin_env

    def save_curves(self, log_folder: StrPath) -> list[Path]:
        """Plot the learning curves of each ranking, in the common parent directory of its runs.

        :param log_folder: The log directory, which is used if it is itself one of the runs.
        :return: The paths of the images.
        """
        paths = []
        for ranking in self.rankings:
            directory = _get_common_directory(ranking, Path(log_folder))
            paths.append(create_numbered_file(directory / CURVES, _plot_curves(ranking)))
        return paths

    def _repr_html_(self) -> str:
        """Return the HTML that a notebook displays, with the learning curves."""
        verdict = self.verdict if self.tables else f"Finished runs: 0 of {self.n_runs}."
        notes = [text for text in [verdict, *self.diagnoses, *self.remarks] if text]
        report = Report("", notes, self.tables)
        for ranking in self.rankings:
            report.add_figure("curves", "Learning curves.", _plot_curves(ranking))
        return report._repr_html_()


def conclude(folders: Iterable[StrPath | Run]) -> TrainingSummary:
    """Summarize runs, as train.py does after training.

    :param folders: The run directories, such as the result of `train`.
    :return: The summary. It has no tables if no run has finished.
    :raises InputError: If a run's files are corrupt.
    """
    runs = [entry if isinstance(entry, Run) else Run(Path(entry)) for entry in folders]
    finished = [run for run in runs if run.finished]
    if not finished:
        return TrainingSummary(len(runs))
    groups = group_runs(runs)
    rankings = rank_groups(groups)
    messages = list_group_warnings(groups)
    if excluded := [run for run in runs if run.failure_kind == "infrastructure"]:
        messages.append(
            f"Excluded after an infrastructure failure: {format_run_paths(excluded, 3)}."
        )
    return TrainingSummary(
        n_runs=len(runs),
        diagnoses=_diagnose_groups(groups),
        tables=[_create_table(ranking) for ranking in rankings],
        verdict=_format_verdict(finished, len(runs)),
        remarks=messages,
        rankings=[ranking for ranking in rankings if ranking.groups[0].runs],
    )


def prepare_summary(configs: Sequence[RunConfig]) -> None:
    """Import Matplotlib and cache the baselines while the runs train, to speed up the summary."""
    import mountaincar_ppo.reports.plots  # noqa: F401  # It loads Matplotlib.

    for config in configs:
        if not config.settings.env_wrapper:
            get_builtin_baseline(Task.from_preset(config), config.final_eval_episodes)


def _plot_curves(ranking: Ranking) -> bytes:
    groups = {ranking.get_label(group): group for group in ranking.groups}
    return plot_learning_curves(groups, Palette(ranking.groups), ranking.title)


def _diagnose_groups(groups: Sequence[SeedGroup]) -> list[str]:
    """Diagnose the first unsuccessful run of each group, and list the others."""
    diagnoses = []
    for group in groups:
        if failing := [run for run in group.runs if diagnose_run(run)]:
            first, *others = failing
            outcome = "collapsed" if find_collapse(first) else "did not learn"
            diagnoses.append(f"{first.short_name} {outcome}. {diagnose_run(first)}")
            if others:
                diagnoses[-1] += f"\nAlso unsuccessful: {format_run_paths(others, 3)}."
        if len(diagnoses) == MAX_DIAGNOSES:
            break
    return diagnoses


def _create_table(ranking: Ranking) -> Table:
    has_one_seed = all(len(group.runs) == group.n_seeds == 1 for group in ranking.groups)
    has_one_variant = len({group.variant for group in ranking.groups}) == 1
    return (
        create_runs_table(ranking) if has_one_seed and has_one_variant else ranking.create_table()
    )


def _format_verdict(finished: Sequence[Run], n_runs: int) -> str:
    better = [is_better_than_random(run) for run in finished]
    solved = [is_solved(run) for run in finished]
    sentences = []
    if better.count(None) < len(finished):
        sentences.append(f"Better than random: {better.count(True)} of {n_runs}.")
    if solved.count(None) < len(finished):
        sentences.append(f"Solve the task: {solved.count(True)} of {n_runs}.")
    return " ".join(sentences)


def _get_common_directory(ranking: Ranking, log_folder: Path) -> Path:
    paths = [run.path for group in ranking.groups for run in group.runs]
    if log_folder in paths:  # A single run was resumed by its directory.
        return log_folder
    return Path(os.path.commonpath([path.parent for path in paths]))
