"""Assign version ids that separate the runs from before and after a code change."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from mountaincar_ppo.runs.code_version import UNRECORDED, Checksums, format_id, is_conflict
from mountaincar_ppo.runs.run import Run

BASELINE_STANDARD_ERRORS = 5


class Version(NamedTuple):
    """The version ids of a run's code. An id is empty if all comparable runs share it."""

    environment: str = ""
    training: str = ""
    env_number: int | None = None  # from 1, oldest first; -1 if unrecorded


def assign_versions(runs: Iterable[Run]) -> dict[Run, Version]:
    """Return the version of each run, relative to the other runs on its task."""
    # A reevaluated run keeps the version that it was trained on.
    stored_runs = sorted(
        (Run(run.path) if run.reevaluation else run for run in runs), key=Run.get_creation_sort_key
    )
    versions: dict[Run, Version] = {}
    for task_runs in _partition_runs(stored_runs, lambda run: run.evaluation_task):
        clusters = _cluster_runs(task_runs, _get_env_checksums, _has_different_baseline)
        ids = [format_id(_get_env_checksums(run), _get_random_return(run)) for run, *_ in clusters]
        recorded_ids = [env_id for env_id in ids if env_id != UNRECORDED]
        training_ids = _get_training_ids(task_runs)
        for env_id, cluster in zip(ids, clusters, strict=True):
            number = -1 if env_id == UNRECORDED else recorded_ids.index(env_id) + 1
            version = Version(env_id, env_number=number) if len(clusters) > 1 else Version()
            versions |= {run: version._replace(training=training_ids[run]) for run in cluster}
    return versions


def _get_training_ids(runs: Sequence[Run]) -> dict[Run, str]:
    """Return an id for each run that conflicts with another of its algorithm, else ""."""
    ids: dict[Run, str] = {}
    for algo_runs in _partition_runs(runs, lambda run: run.config.get_identity()["algo"]):
        clusters = []
        for comparable_runs in _partition_runs(algo_runs, _get_custom_training_code):
            clusters += _cluster_runs(comparable_runs, _get_training_checksums)
        merged = [_merge_checksums(map(_get_training_checksums, cluster)) for cluster in clusters]
        for cluster, checksums in zip(clusters, merged, strict=True):
            is_ambiguous = any(is_conflict(checksums, other) for other in merged)
            ids |= dict.fromkeys(cluster, cluster[0].code_version.training_id * is_ambiguous)
    return ids


def _cluster_runs(
    runs: Sequence[Run],
    get_checksums: Callable[[Run], Checksums],
    is_different: Callable[[Run, Run], bool] = lambda *_: False,
) -> list[list[Run]]:
    """Add each run to the newest cluster that it does not conflict with."""
    clusters: list[tuple[dict[str, str], list[Run]]] = []
    for run in runs:
        checksums = get_checksums(run)
        for merged, members in reversed(clusters):
            if not (is_conflict(checksums, merged) or is_different(run, members[0])):
                merged.update(checksums)
                members.append(run)
                break
        else:
            clusters.append((dict(checksums), [run]))
    return [members for _, members in clusters]


def _partition_runs(runs: Iterable[Run], get_key: Callable[[Run], Hashable]) -> list[list[Run]]:
    runs_by_key = defaultdict(list)
    for run in runs:
        runs_by_key[get_key(run)].append(run)
    return list(runs_by_key.values())


def _merge_checksums(mappings: Iterable[Checksums]) -> Checksums:
    return {name: checksum for mapping in mappings for name, checksum in mapping.items()}


def _get_custom_training_code(run: Run) -> Hashable:
    return run.config.settings.env_wrapper, run.config.settings.callback


def _get_training_checksums(run: Run) -> Checksums:
    version = run.code_version
    return version.training | {"<resumed from>": " ".join(version.resumed_from)}


def _get_env_checksums(run: Run) -> Checksums:
    version = run.code_version
    if version.environment or UNRECORDED not in version.training:
        return version.environment
    if run.evaluation_task.is_builtin_env and not _can_truncate_evaluation(run):
        return {}
    return {"<no trajectory>": ""} if run.stored_baseline else {UNRECORDED: ""}


def _can_truncate_evaluation(run: Run) -> bool:
    """Return whether a wrapper may have ended evaluation episodes early, as before format 3."""
    if run.stored_baseline or not (run.finished and run.config.settings.env_wrapper):
        return False
    result = run.summary.score
    return result.length != run.evaluation_task.max_episode_steps and result.success_rate != 1


def _get_random_return(run: Run) -> float | None:
    """Return the random policy's return for a run in format 3 or 4, as part of its version."""
    baseline = run.stored_baseline if UNRECORDED in run.code_version.training else None
    return baseline.random.shaped_return if baseline and baseline.random else None


def _has_different_baseline(first: Run, second: Run) -> bool:
    """Compare two runs in format 3 or 4, which store no trajectory of a stochastic environment."""
    if any(UNRECORDED not in run.code_version.training for run in (first, second)):
        return False
    left, right = (run.stored_baseline and run.stored_baseline.random for run in (first, second))
    if not (left and right):
        return False
    tolerance = BASELINE_STANDARD_ERRORS * math.hypot(left.standard_error, right.standard_error)
    return not math.isclose(
        left.shaped_return, right.shaped_return, rel_tol=1e-4, abs_tol=tolerance
    )
