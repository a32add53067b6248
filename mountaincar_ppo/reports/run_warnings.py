"""Warnings about code versions, duplicate seeds, failures and run notes in a set of groups."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from mountaincar_ppo.reports.grouping import SeedGroup
from mountaincar_ppo.runs.code_version import UNRECORDED
from mountaincar_ppo.runs.loading import is_different_result
from mountaincar_ppo.runs.run import Run

MAX_LISTED_RUNS = 20


def list_group_warnings(groups: Sequence[SeedGroup]) -> list[str]:
    """Return the warnings to display with a table of `groups`."""
    runs = [run for group in groups for run in group.runs]
    warnings = [*_iter_code_version_warnings(groups), *_iter_duplicate_seed_warnings(groups)]
    if failed := [run for group in groups for run in group.failed]:
        warnings.append(f"Failed runs (see error.txt): {format_run_paths(failed, 3)}.")
    return [*warnings, *_iter_library_version_warnings(runs), *_iter_run_notes(runs)]


def format_run_paths(runs: Sequence[Run], max_count: int = MAX_LISTED_RUNS) -> str:
    """Format the first `max_count` run directories, and the number of remaining ones."""
    paths = ", ".join(str(run.path) for run in runs[:max_count])
    return f"{paths} and {len(runs) - max_count} more" if len(runs) > max_count else paths


def _iter_code_version_warnings(groups: Sequence[SeedGroup]) -> Iterator[str]:
    advice = "`compare.py runs --trust` evaluates all of them again, and ranks them together."
    for env in dict.fromkeys(group.config.env for group in groups):
        env_groups = [group for group in groups if group.config.env == env]
        versions = {group.env_version for group in env_groups}
        if len(versions - {"", UNRECORDED}) > 1:
            yield f"The code or data of {env} differs between these runs. {advice}"
        if UNRECORDED in versions:
            yield f"Some runs on {env} did not record the version of the environment. {advice}"
        if len({group.first_run.n_eval_episodes for group in env_groups}) > 1:
            yield f"The runs on {env} differ in their number of evaluation episodes. {advice}"
    if any(group.version.training for group in groups):
        yield (
            "The trainer, a wrapper or a callback differs between these runs, so each version has"
            " its own row. code_version.json lists the files of a run."
        )

    changed_runs = [
        run
        for group in groups
        for run in group.runs
        if run.reevaluation and is_different_result(run.summary.score, Run(run.path).summary.score)
    ]
    if changed_runs:
        yield (
            "Evaluated on the current environment, with a result that differs from the stored one:"
            f" {format_run_paths(changed_runs, 3)}."
        )


def _iter_duplicate_seed_warnings(groups: Sequence[SeedGroup]) -> Iterator[str]:
    same_result_runs, different_result_runs = [], []
    for group in groups:
        newest_by_seed = {run.config.seed: run for run in group.runs + group.failed}
        for run in group.superseded:
            if _get_result(run) == _get_result(newest_by_seed[run.config.seed]):
                same_result_runs.append(run)
            else:
                different_result_runs.append(run)
    if same_result_runs:
        yield f"Excluded runs that repeat a seed with the same result: {len(same_result_runs)}."
    if different_result_runs:
        paths = format_run_paths(different_result_runs)
        yield f"Excluded, as a newer run of the same seed has a different result: {paths}."


def _get_result(run: Run) -> object:
    return run.summary.eval if run.finished else None


def _iter_library_version_warnings(runs: Sequence[Run]) -> Iterator[str]:
    versions: defaultdict[str, set[str]] = defaultdict(set)
    for run in runs:
        for library, version in run.versions.items():
            versions[library].add(version)
    conflicts = [
        f"{library} {' and '.join(sorted(library_versions))}"
        for library, library_versions in versions.items()
        if len(library_versions) > 1
    ]
    if conflicts:
        yield f"These runs used different library versions: {'; '.join(conflicts)}."


def _iter_run_notes(runs: Sequence[Run]) -> Iterator[str]:
    """Yield the run notes. Notes that differ only in their numbers are shown once."""
    notes_by_template: defaultdict[str, list[tuple[Run, str]]] = defaultdict(list)
    for run in runs:
        for note in run.read_notes():
            notes_by_template[re.sub(r"-?\d[\d.,e+-]*", "", note)].append((run, note))
    for (first_run, note), *duplicates in notes_by_template.values():
        warning = f"{first_run.path}: {note}"
        if other_runs := [run for run, _ in duplicates if run != first_run]:
            warning += f" This also applies to {format_run_paths(other_runs, 3)}."
        yield warning
