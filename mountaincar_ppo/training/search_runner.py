"""Execution of a search: its trials, and the test of the best one on held-out seeds."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from mountaincar_ppo.config.presets import format_preset
from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.values import format_value
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError, TrainingError
from mountaincar_ppo.reports.grouping import group_runs
from mountaincar_ppo.reports.ranking import Ranking
from mountaincar_ppo.reports.statistics import is_significantly_higher
from mountaincar_ppo.runs.code_version import CODE_VERSION
from mountaincar_ppo.runs.discovery import TRIALS, VERDICT, WINNER, mark_latest
from mountaincar_ppo.runs.file_utils import iter_numbered_paths, write_atomically
from mountaincar_ppo.runs.run import CHECKPOINT, INITIAL, Run, read_code_version
from mountaincar_ppo.runs.trust import TRAINING_CODE_KEYS, list_untrusted_imports
from mountaincar_ppo.training.executor import Executor, require_finished
from mountaincar_ppo.training.run_store import RunStore
from mountaincar_ppo.training.search_config import Params, Search
from mountaincar_ppo.training.worker import has_custom_code
lazy from mountaincar_ppo.training.optuna_search import STUDY, OptunaSearch, Trial

MAX_ATTEMPTS = 3  # per run, after infrastructure failures
PRESET_NAME = "found"
ALPHA = 0.05  # significance level of the test of the best trial against the base configuration


class SearchResult(NamedTuple):
    """The best trial of a finished search, and its runs on the held-out seeds."""

    directory: Path
    runs: list[Run]  # of the best trial and the base configuration, on the held-out seeds
    best_config: RunConfig
    preset_path: Path | None  # the best trial as a preset, if it is significantly better
    n_runs: int  # including the trials

    def format_best_preset(self) -> str:
        return format_preset(self.best_config, PRESET_NAME)

    def get_train_arguments(self) -> list[str]:
        """Return the arguments of train.py that train the best settings."""
        best = self.best_config
        arguments = ["--algo", best.algo, "--env", best.env]
        if not best.trained_agent:
            return [*arguments, "--conf-file", str(self.preset_path), "--preset", PRESET_NAME]
        # --trained-agent excludes --preset, so the best settings are passed as overrides.
        settings = best.settings.to_dict(best.algo)
        overrides = {key: settings[key] for key in [*best.overridden_preset_values, "n_timesteps"]}
        arguments += ["--trained-agent", best.trained_agent, "--hyperparams"]
        arguments += [f"{key}:{json.dumps(value)}" for key, value in overrides.items()]
        if list_untrusted_imports(best, TRAINING_CODE_KEYS, best.env):
            arguments.append("--trust")
        return arguments


class SearchRunner:
    """Trains the trials of a search as ordinary runs.

    :param search: The search configuration.
    :param directory: The search directory.
    :param executor: Trains the runs.
    """

    def __init__(self, search: Search, directory: Path, executor: Executor) -> None:
        self._search = search
        self._directory = directory
        self._executor = executor
        files = {}
        if search.base_config.trained_agent:
            files[INITIAL] = (directory / INITIAL).read_bytes()
        self._trial_store = RunStore(directory / TRIALS, files)
        self._held_out_store = RunStore(directory, files)

    def run(self) -> SearchResult:
        """Run the trials, then compare the best with the base configuration on held-out seeds.

        :return: The best trial and the result of the comparison.
        :raises TrainingError: If every trial fails, the code changes, or a run fails for a reason
            other than divergence.
        """
        search = self._search
        self._executor.progress.on_start(self._directory, search.get_unchecked_configs())
        if search.is_outdated(self._directory):
            self._restart_study()
        best = OptunaSearch(
            search, self._directory, self._evaluate_params, self._report_trial
        ).find_best_params()
        if best is None:
            raise TrainingError(
                f"Every trial failed; see error.txt under {self._trial_store.directory}"
            )

        self._executor.progress.report_status(
            "Training the best trial and the base settings on"
            f" {len(search.held_out_seeds)} held-out seeds each."
        )
        best_runs = self._find_or_create_runs(best, search.held_out_seeds, self._held_out_store)
        base_runs = self._find_or_create_runs({}, search.held_out_seeds, self._held_out_store)
        runs = list(dict.fromkeys(best_runs + base_runs))
        mark_latest(self._directory.parent, runs)
        self._train_with_retries(runs)

        config = best_runs[0].config
        preset_path = None
        if _is_significantly_better(best_runs, base_runs):
            preset_path = self._directory / WINNER
            write_atomically(preset_path, format_preset(config, PRESET_NAME).encode())
        outcome = {"best": best, "is_better_than_the_start": preset_path is not None}
        write_atomically(self._directory / VERDICT, json.dumps(outcome, indent=2).encode())
        return SearchResult(self._directory, runs, config, preset_path, self._count_runs())

    def _evaluate_params(
        self, requests: Sequence[tuple[Params, Sequence[int]]]
    ) -> list[list[float] | None]:
        runs_per_request = []
        for params, seeds in requests:
            try:
                configs = self._search.create_configs([params], seeds, self._executor.env_checker)
            except InputError:  # Values that are valid separately may be invalid in combination.
                configs = []
            runs_per_request.append(self._trial_store.find_or_create(configs))
        self._train_with_retries([run for runs in runs_per_request for run in runs])

        scores: list[list[float] | None] = []
        for runs in runs_per_request:
            if runs and all(run.finished for run in runs):
                scores.append([run.summary.score.shaped_return for run in runs])
            else:
                scores.append(None)
        return scores

    def _find_or_create_runs(
        self, params: Params, seeds: Sequence[int], store: RunStore
    ) -> list[Run]:
        configs = self._search.create_configs([params], seeds, self._executor.env_checker)
        return store.find_or_create(configs)

    def _train_with_retries(self, runs: Sequence[Run]) -> None:
        """Train each run until it finishes or diverges. No other failure may penalize a trial."""
        pending = [run for run in runs if run.failure_kind != "divergence"]
        for attempt in range(1, MAX_ATTEMPTS + 1):
            for run in pending:
                self._delete_inexact_checkpoint(run)
            results = self._executor.execute(pending, report_each=False)
            failures = [
                result for result in results if result.status in ("infrastructure", "exception")
            ]
            if attempt == MAX_ATTEMPTS or any(result.status == "exception" for result in failures):
                require_finished(failures)
            pending = [result.run for result in failures]
        for run in runs:
            if run.finished:
                self._require_same_code(run)

    def _require_same_code(self, run: Run) -> None:
        """Add the files of `run` to the search's code version, or fail if they conflict."""
        path = self._directory / CODE_VERSION
        stored = read_code_version(self._directory) if path.exists() else None
        if stored and stored.conflicts_with(run.code_version):
            raise TrainingError(
                f"the code changed during the search, before {run.path}. --resume repeats the"
                " trials with the current code"
            )
        merged = stored.merge(run.code_version) if stored else run.code_version
        if merged != stored:
            write_atomically(path, merged.model_dump_json(indent=2).encode())

    def _restart_study(self) -> None:
        """Archive the study. The new one repeats its trials, so that no result is of older code."""
        self._executor.progress.report_status(
            "The stored trials ran with another version of the code, so they are trained again."
        )
        if (path := self._directory / STUDY).exists():
            path.rename(next(target for target in iter_numbered_paths(path) if not target.exists()))
        (self._directory / CODE_VERSION).unlink(missing_ok=True)

    def _delete_inexact_checkpoint(self, run: Run) -> None:
        """Delete a checkpoint whose resume may be inexact, which could change the best trial."""
        is_exact = Task.from_config(run.config).is_replayable and not has_custom_code(run.config)
        if not (run.finished or is_exact):
            with run.lock():
                (run.path / CHECKPOINT).unlink(missing_ok=True)

    def _report_trial(self, n_finished: int, trial: Trial) -> None:
        settings = " ".join(f"{key}:{format_value(value)}" for key, value in trial.params.items())
        result = "failed"
        if not trial.has_failed:
            result = f"{fmean(trial.scores):.2f} on {len(trial.scores)} seeds"
        self._executor.progress.report_status(
            f"[{n_finished}/{self._search.n_trials}] {settings}  {result}"
            f" ({self._count_runs()} runs so far)"
        )

    def _count_runs(self) -> int:
        return len(self._trial_store) + len(self._held_out_store)


def _is_significantly_better(best_runs: list[Run], base_runs: list[Run]) -> bool:
    if best_runs == base_runs:
        return False
    # Each list is one group, because `_require_same_code` has excluded code changes.
    best, *_ = group_runs(best_runs)
    base, *_ = group_runs(base_runs)
    if not (best.runs and base.runs):
        return bool(best.runs)
    ranking = Ranking(best.task, [best, base])
    return is_significantly_higher(ranking.get_returns(best), ranking.get_returns(base), ALPHA)
