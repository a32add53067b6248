"""Creation and reuse of the runs under a log directory."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from mountaincar_ppo.config.run_config import ConfigKey, RunConfig
from mountaincar_ppo.runs.discovery import create_runs, list_runs
from mountaincar_ppo.runs.run import CHECKPOINT, Run


class RunStore:
    """The runs under a directory, indexed by config and seed.

    :param directory: The log directory.
    :param files: The contents of files to write into each new run directory, by name.
    """

    def __init__(self, directory: Path, files: Mapping[str, bytes] | None = None) -> None:
        self.directory = directory
        self._files = dict(files or {})

    def __len__(self) -> int:
        return sum(len(runs) for runs in self._runs_by_key.values())

    def create(self, configs: Sequence[RunConfig]) -> list[Run]:
        """Create a new run for each config."""
        return create_runs(self.directory, configs, self._files)

    def find_or_create(self, configs: Sequence[RunConfig]) -> list[Run]:
        """Return one run for each config. A stored one is reused only if its code is current."""
        runs = {config: self._find_reusable_run(config) for config in configs}
        missing = {
            (config.config_key, config.seed): config for config, run in runs.items() if run is None
        }
        if missing:
            for key, run in zip(missing, self.create(list(missing.values())), strict=True):
                self._runs_by_key[key].append(run)
        return [
            runs[config] or self._runs_by_key[config.config_key, config.seed][-1]
            for config in configs
        ]

    def _find_reusable_run(self, config: RunConfig) -> Run | None:
        for run in reversed(self._runs_by_key[config.config_key, config.seed]):
            has_result = run.finished or run.failure_kind == "divergence"
            has_progress = has_result or (run.path / CHECKPOINT).exists()
            if not has_progress or run.code_version.is_current(config):
                return run
        return None

    @cached_property
    def _runs_by_key(self) -> defaultdict[tuple[ConfigKey, int], list[Run]]:
        """The runs by config key and seed. The newest finished run is last."""
        runs = defaultdict(list)
        for run in sorted(
            list_runs(self.directory), key=lambda run: (run.finished, run.get_creation_sort_key())
        ):
            runs[run.config.config_key, run.config.seed].append(run)
        return runs
