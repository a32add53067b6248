"""Store the results of `compare.py lockstep`, and find those that apply to a report's runs."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mountaincar_ppo.config.algorithms import ALGORITHMS, PPO_ALGORITHMS, SB3_PPO
from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.settings import validate_model
from mountaincar_ppo.envs.file_tracking import hash_values
from mountaincar_ppo.reports.grouping import SeedGroup
from mountaincar_ppo.reports.html_report import Table
from mountaincar_ppo.reports.ranking import Ranking
from mountaincar_ppo.runs.code_version import compute_trainer_checksums
from mountaincar_ppo.runs.discovery import STAGING_PREFIX, wrap_write_errors
from mountaincar_ppo.runs.file_utils import wrap_read_errors
from mountaincar_ppo.runs.provenance import get_installed_versions
from mountaincar_ppo.runs.run import Run

LOCKSTEP_DIRECTORY = "lockstep"


class StoredLockstepResult(BaseModel, frozen=True, ser_json_inf_nan="strings"):
    """The content of a file in `LOCKSTEP_DIRECTORY`. docs/inhouse.md describes it."""

    env: str
    settings: dict[str, Any]
    seed: int
    checksums: dict[str, str]  # of both trainers and the user's files, as in code_version.json
    versions: dict[str, str]
    passed: bool
    message: str
    stages: dict[str, tuple[float, float]]  # the maximum difference and the tolerance

    def save(self, log_directory: Path) -> None:
        """Write the result atomically. It replaces one of the same settings, code and seed.

        :raises InputError: If `log_directory` is not writable.
        """
        code_key = hash_values([sorted(self.checksums.items()), sorted(self.versions.items())])
        name = f"{_hash_settings(self.env, self.settings)}_{code_key}_seed{self.seed}.json"
        directory = log_directory / LOCKSTEP_DIRECTORY
        with (
            wrap_write_errors(directory),
            tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=directory) as staging,
        ):
            Path(staging, name).write_text(self.model_dump_json(indent=2), encoding="utf-8")
            Path(staging, name).replace(directory / name)

    def has_same_code(self, run: Run) -> bool:
        """Return whether lockstep used every file and library that `run` recorded, unchanged."""
        version = run.code_version
        return (
            not version.resumed_from
            and (version.environment | version.training).items() <= self.checksums.items()
            and run.versions.items() <= self.versions.items()
        )


def get_compared_settings(config: RunConfig) -> dict[str, Any]:
    """Return the settings that affect lockstep, which sets its own budget and runs no callback."""
    settings = config.settings.to_dict(SB3_PPO)
    del settings["n_timesteps"], settings["callback"]
    return settings


def iter_lockstep_tables(ranking: Ranking, directory: Path) -> Iterator[Table]:
    """Yield a table for each stored result that has the settings and code of a variant's runs.

    :param ranking: The groups of one task.
    :param directory: The report's input directory. The log directory of each run is searched too.
    :raises InputError: If a result for these settings is corrupt.
    """
    groups_by_key = defaultdict(list)
    for group in ranking.groups:
        config = group.config
        if group.algo in PPO_ALGORITHMS and not config.settings.callback:
            groups_by_key[_hash_settings(config.env, get_compared_settings(config))].append(group)
    for key, groups in groups_by_key.items():
        # A run directory is <log directory>/<env>/<variant>/<run>.
        directories = {group.first_run.path.resolve().parent.parent.parent for group in groups}
        results_by_labels = defaultdict(list)
        for result in _read_results({directory.resolve(), *directories}, key):
            if matches := _find_matching_groups(result, groups):
                variants = dict.fromkeys(ranking.variant_labels[group.variant] for group in matches)
                results_by_labels[" and ".join(variants)].append(result)
        for labels, results in results_by_labels.items():
            yield _create_table(labels, results)


def _hash_settings(env: str, settings: dict[str, Any]) -> str:
    return hash_values([env, json.dumps(settings, sort_keys=True)])


def _read_results(log_directories: Iterable[Path], key: str) -> Iterator[StoredLockstepResult]:
    for directory in sorted(log_directories):
        for path in sorted((directory / LOCKSTEP_DIRECTORY).glob(f"{key}_*.json")):
            with wrap_read_errors(path):
                result = validate_model(StoredLockstepResult, json.loads(path.read_bytes()))
            yield result


def _find_matching_groups(
    result: StoredLockstepResult, groups: Sequence[SeedGroup]
) -> list[SeedGroup]:
    """Return the groups with the code of `result`, or none unless both trainers match.

    A trainer without runs must match the current code.
    """
    matches = []
    for algo in PPO_ALGORITHMS:
        algo_groups = [group for group in groups if group.algo == algo]
        algo_matches = [
            group
            for group in algo_groups
            if all(map(result.has_same_code, group.runs + group.failed))
        ]
        if not (algo_matches if algo_groups else _has_current_code(result, algo)):
            return []
        matches += algo_matches
    return matches


def _has_current_code(result: StoredLockstepResult, algo: str) -> bool:
    checksums = compute_trainer_checksums(ALGORITHMS[algo].is_inhouse)
    has_same_files = checksums.items() <= result.checksums.items()
    return has_same_files and result.versions == get_installed_versions()


def _create_table(labels: str, results: Sequence[StoredLockstepResult]) -> Table:
    """Combine the results of several seeds. One failure is enough to fail."""
    decisive_result = min(results, key=lambda result: result.passed)
    rows = []
    for stage, (_, tolerance) in decisive_result.stages.items():
        difference = max(result.stages[stage][0] for result in results if stage in result.stages)
        cells = [f"{difference:.1e}", f"{tolerance:.0e}"] if tolerance else ["", "exact"]
        rows.append([stage, *cells, "ok" if difference <= tolerance else "DIFFERS"])
    seeds = ", ".join(map(str, sorted({result.seed for result in results})))
    return Table(
        f"Lockstep on {labels}",
        ["Stage", "Max difference", "Tolerance", "Result"],
        rows,
        "Lockstep gave both trainers the same weights and random numbers, with the"
        f" settings and code of these runs, and compared every stage. Seeds: {seeds}.",
        conclusion=decisive_result.message,
    )
