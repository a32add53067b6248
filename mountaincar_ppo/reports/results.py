"""One row per run, for `results` and runs.csv."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mountaincar_ppo.config.settings import SETTING_KEYS
from mountaincar_ppo.envs.policy_evaluation import EvaluationResult
from mountaincar_ppo.reports.versions import Version, assign_versions
from mountaincar_ppo.runs.discovery import StrPath, find_runs_and_scripts
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.runs.script_runs import ScriptRun

METRIC_KEYS = [name for name in EvaluationResult._fields if name not in ("info", "first_returns")]
IDENTITY_KEYS = ("run", "variant", "algo", "env", "preset", "seed", "status")
RESULT_KEYS = ("score", *METRIC_KEYS, "timesteps", "total_timesteps", "train_seconds")
PROVENANCE_KEYS = ("trained_agent", "agent_checksum", "env_version", "code_version")
KEYS = (*IDENTITY_KEYS, *RESULT_KEYS, *PROVENANCE_KEYS, *SETTING_KEYS)


def results(folder: StrPath = "logs") -> list[dict[str, Any]]:
    """Load the settings and results of every run, in a form that `pandas.DataFrame` accepts.

    Emits a `UserWarning` if the runs used different versions of an environment.

    :param folder: Directory to search recursively for runs.
    :return: One dict per run, all with the same keys. Missing values are None.
    :raises InputError: If `folder` contains no runs, or a run's files are corrupt.
    """
    rows = create_run_rows(*find_runs_and_scripts(Path(folder)))
    for env in dict.fromkeys(row["env"] for row in rows if row["env_version"]):
        warnings.warn(
            f"{env} is not the same in all of these runs; compare returns within one env_version",
            stacklevel=2,
        )
    return rows


def create_run_rows(runs: Sequence[Run], script_runs: Sequence[ScriptRun]) -> list[dict[str, Any]]:
    """Create one row per run and script run, all with the same keys."""
    versions = assign_versions(run for run in runs if run.status != "unfinished")
    rows = [
        *(_create_run_row(run, versions.get(run, Version())) for run in runs),
        *map(_create_script_row, script_runs),
    ]
    defaults = dict.fromkeys(key for row in rows for key in row)  # `info_keywords` vary by run.
    return [defaults | row for row in rows]


def _create_run_row(run: Run, version: Version) -> dict[str, Any]:
    config = run.config
    row: dict[str, Any] = dict.fromkeys(KEYS)
    row |= {"run": str(run.path), "variant": config.variant, "status": run.status}
    row |= config.get_identity() | config.settings.to_dict(config.algo)
    row |= config.model_dump(include={"trained_agent", "agent_checksum"})
    row["env_version"] = version.env_number
    if run.status != "unfinished":
        row["code_version"] = version.training or run.code_version.training_id
    if run.finished:
        row |= run.summary.eval.to_row()
        row |= run.summary.model_dump(include={"timesteps", "train_seconds"})
        row |= {"score": run.summary.score.shaped_return, "total_timesteps": run.total_timesteps}
    return row


def _create_script_row(run: ScriptRun) -> dict[str, Any]:
    config = run.config
    row: dict[str, Any] = dict.fromkeys(KEYS)
    row |= {"run": str(run.path), "variant": config.variant, "algo": "script", "status": run.status}
    row |= config.model_dump(include={"env", "preset", "seed", "timesteps"})
    return row | {
        "total_timesteps": config.timesteps,
        "max_episode_steps": config.script_time_limit,
    }
