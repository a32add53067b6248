"""The configuration of a hyperparameter search, and its storage in search.json."""

import json
import zlib
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field

from mountaincar_ppo.config.run_config import MAX_RUNS, RunConfig
from mountaincar_ppo.config.search_space import Range, Sweep, get_default_search_space
from mountaincar_ppo.config.settings import validate_model
from mountaincar_ppo.config.values import format_value
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.runs.code_version import CODE_VERSION
from mountaincar_ppo.runs.discovery import (
    SEARCH,
    TRIALS,
    VERDICT,
    WINNER,
    list_runs,
    wrap_write_errors,
)
from mountaincar_ppo.runs.file_utils import iter_numbered_paths, wrap_read_errors, write_atomically
from mountaincar_ppo.runs.migrations import from_document, migrate_trained_agent, to_document
from mountaincar_ppo.runs.run import INITIAL, read_arrays, read_code_version
from mountaincar_ppo.training.base_configs import BaseConfigs
from mountaincar_ppo.training.custom_code_checks import check_custom_code
from mountaincar_ppo.training.run_configs import check_run_count, plan_runs

Params = dict[str, Any]  # a value for each searched setting

DEFAULT_N_TRIALS = 30
MIN_TRIAL_BATCH_SIZE = 6
TRIAL_SEEDS = 10  # With fewer, settings that fail on some seeds would often rank first.
FIRST_HELD_OUT_SEED = 1000
HELD_OUT_SEEDS = 20


class Search(BaseModel):
    """The base configuration, search space and seeds of a search.

    The field names, or their aliases, are the keys of search.json.
    """

    base_config: Annotated[RunConfig, Field(alias="start")]
    overrides: dict[str, Any]
    ranges: dict[str, Range]
    choices: dict[str, Annotated[list[Any], Field(min_length=1)]]
    seeds: Annotated[list[int], Field(min_length=1)]
    eval_freq: int | str | None
    trial_batch_size: Annotated[int, Field(ge=1, alias="round_size")] = MIN_TRIAL_BATCH_SIZE
    n_trials: Annotated[int, Field(ge=1, le=MAX_RUNS)]
    n_trial_seeds: Annotated[int, Field(ge=1, le=MAX_RUNS)] | None = None

    @classmethod
    def from_arguments(
        cls,
        base_configs: BaseConfigs,
        sweep: Sweep,
        overrides: Mapping[str, Any],
        seeds: Sequence[int],
        n_trials: int | None,
        eval_freq: int | None,
        env_checker: EnvChecker,
        n_trial_seeds: int | None = None,
    ) -> Self:
        """Create a search from the arguments of `train`, or raise `InputError`."""
        if len(base_configs.configs) != 1:
            raise InputError(
                "--optimize takes one algorithm and one preset, got"
                f" {len(base_configs.configs)} combinations"
            )
        check_run_count(len(seeds))
        (base_config,) = base_configs.configs
        sweep = sweep or get_default_search_space(base_config)
        fields = {
            "start": base_config,
            "overrides": overrides,
            "ranges": {key: values for key, values in sweep.items() if isinstance(values, Range)},
            "choices": {
                key: values for key, values in sweep.items() if not isinstance(values, Range)
            },
            "seeds": list(dict.fromkeys(seeds)),
            "eval_freq": eval_freq,
            "n_trial_seeds": n_trial_seeds,
            "n_trials": DEFAULT_N_TRIALS if n_trials is None else n_trials,
        }
        search = validate_model(cls, fields)
        check_run_count(search.max_runs)
        for key, values in sweep.items():
            if isinstance(values, Range):
                values = [values.to_setting(values.low), values.to_setting(values.high)]
            configs = search.create_configs(
                [{key: value} for value in values], seeds[:1], env_checker
            )
            if len({Task.from_preset(config) for config in configs}) > 1:
                raise InputError(f"--sweep {key} changes the task, so returns are not comparable")
            check_custom_code(configs, b"", env_checker)
        base_configs.check_spaces(
            search.create_configs([{}], search.held_out_seeds, env_checker), env_checker
        )
        _require_optuna()
        return search

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the search that is stored in `directory`."""
        _require_optuna()
        with wrap_read_errors(directory / SEARCH):
            fields = json.loads((directory / SEARCH).read_bytes())
            base_config = from_document(fields["start"])
            if base_config.trained_agent and not base_config.agent_checksum:
                base_config = migrate_trained_agent(base_config, read_arrays(directory / INITIAL))
            return validate_model(cls, fields | {"start": base_config})

    @property
    def trial_seeds(self) -> list[int]:
        """The given seeds, extended with consecutive ones to at least `n_trial_seeds`."""
        first_extra = max(self.seeds) + 1
        n_extra = (self.n_trial_seeds or TRIAL_SEEDS) - len(self.seeds)
        return [*self.seeds, *range(first_extra, first_extra + n_extra)]

    @property
    def held_out_seeds(self) -> range:
        """The seeds on which the best trial is compared with the base configuration."""
        first_seed = max(FIRST_HELD_OUT_SEED, max(self.trial_seeds) + 1)
        n_seeds = 2 * self.n_trial_seeds if self.n_trial_seeds else HELD_OUT_SEEDS
        return range(first_seed, first_seed + n_seeds)

    @property
    def max_runs(self) -> int:
        """The number of runs if no trial is pruned."""
        return self.n_trials * len(self.trial_seeds) + 2 * len(self.held_out_seeds)

    def format_base_config(self) -> str:
        overrides = [f"{key}:{format_value(value)}" for key, value in self.overrides.items()]
        return " ".join([self.base_config.variant, *overrides])

    def format_search_space(self) -> str:
        """Format the search space as arguments of `--sweep`."""
        arguments = []
        for key, value_range in self.ranges.items():
            low = format_value(value_range.to_setting(value_range.low))
            arguments.append(f"{key}:{low}..{format_value(value_range.high)}")
        for key, values in self.choices.items():
            arguments.append(f"{key}:{','.join(map(format_value, values))}")
        return " ".join(arguments)

    def create_configs(
        self, params_list: Sequence[Params], seeds: Sequence[int], env_checker: EnvChecker
    ) -> list[RunConfig]:
        """Return a validated config for each element of `params_list` and each seed."""
        # `params` takes precedence over the overrides, and its keys lead the variant's name.
        variants = [{**params, **self.overrides, **params} for params in params_list]
        return plan_runs([self.base_config], variants, seeds, env_checker, self.eval_freq)

    def get_unchecked_configs(self) -> list[RunConfig]:
        """Return configs that name all the code that the runs use, without importing it."""
        configs = [self.base_config.with_settings(self.overrides)]
        for key, values in self.choices.items():
            configs += [
                self.base_config.with_settings(self.overrides | {key: value}) for value in values
            ]
        return configs

    def find_directory(self, log_folder: Path) -> Path:
        """Return the directory of the same search, to continue it, or else a new one.

        A finished search is continued only under the same code, so that its result is kept.
        """
        for path in sorted(log_folder.glob(f"search_*/{SEARCH}")):
            directory = path.parent
            is_finished = any((directory / name).exists() for name in (VERDICT, WINNER))
            if self._is_stored_in(directory) and not (is_finished and self.is_outdated(directory)):
                return directory
        name = f"search_{zlib.crc32(repr(self._get_search_key()).encode()):08x}"
        return next(
            path for path in iter_numbered_paths(log_folder / name) if not (path / SEARCH).exists()
        )

    def is_outdated(self, directory: Path) -> bool:
        """Return whether the trials in `directory` ran with other code, or with unrecorded code."""
        if (directory / CODE_VERSION).exists():
            return not read_code_version(directory).is_current(*self.get_unchecked_configs())
        finished = [run for run in list_runs(directory / TRIALS) if run.finished]
        return not all(run.code_version.is_current(run.config) for run in finished)

    def save(self, directory: Path, files: Mapping[str, bytes], pool_size: int) -> None:
        """Write search.json. A stored trial batch size is kept, because it affects the sampler."""
        if (directory / SEARCH).exists():
            self.trial_batch_size = self.load(directory).trial_batch_size
        else:
            self.trial_batch_size = max(MIN_TRIAL_BATCH_SIZE, pool_size)
        fields = self.model_dump(mode="json", by_alias=True)
        fields["start"] = to_document(self.base_config)
        with wrap_write_errors(directory.parent):
            for name, content in files.items():
                write_atomically(directory / name, content)
            write_atomically(directory / SEARCH, json.dumps(fields, indent=2).encode())
            for name in (VERDICT, WINNER):
                (directory / name).unlink(missing_ok=True)

    def _is_stored_in(self, directory: Path) -> bool:
        try:
            return self.load(directory)._get_search_key() == self._get_search_key()
        except InputError:  # Skip a corrupt search.json.
            return False

    def _get_search_key(self) -> tuple[Any, ...]:
        """Return the identity of the search. It excludes `n_trials`, which may be extended."""
        space = self.model_dump(mode="json", include={"overrides", "ranges", "choices"})
        return (
            self.base_config.preset,
            self.base_config.config_key,
            space,
            self.trial_seeds,
            str(self.eval_freq),
        )


def _require_optuna() -> None:
    if not find_spec("optuna"):
        raise InputError('--optimize needs Optuna: run `pip install ".[tune]"` in the clone')
