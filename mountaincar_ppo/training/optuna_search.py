"""The Optuna study of a search: suggesting batches of trials, and pruning them across seeds.

The study is stored in the search directory, so a resumed search keeps its suggestions even under
another version of Optuna.
"""

import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import TrialState

from mountaincar_ppo.config.values import format_value
from mountaincar_ppo.runs.discovery import TRIALS, list_runs
from mountaincar_ppo.runs.file_utils import wrap_read_errors, write_atomically
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training.search_config import Params, Search

STUDY = "study.log"
# A trial is pruned once a Wilcoxon signed-rank test against the best trial is significant at this
# level. The test needs at least four seeds to reach it.
PRUNING_ALPHA = 0.1
MIN_PRUNING_SEEDS = 4
MIN_SEED_BATCH_SIZE = 2

# Maps each (params, seeds) to one return per seed, or to None if it diverged or is invalid.
Objective = Callable[[Sequence[tuple[Params, Sequence[int]]]], list[list[float] | None]]


@dataclass(eq=False)
class Trial:
    """An Optuna trial, with its settings and its return on each seed so far."""

    handle: optuna.Trial
    params: Params
    scores: list[float] = field(default_factory=list)
    has_failed: bool = False


class OptunaSearch:
    """Optimizes `objective` over the search space, with a resumable study.

    :param search: The search configuration.
    :param directory: The search directory.
    :param objective: Trains and evaluates settings on seeds.
    :param on_trial_end: Called with the number of finished trials and the trial that just finished.
    """

    def __init__(
        self,
        search: Search,
        directory: Path,
        objective: Objective,
        on_trial_end: Callable[[int, Trial], None],
    ) -> None:
        self._search = search
        self._directory = directory
        self._objective = objective
        self._on_trial_end = on_trial_end

    def find_best_params(self) -> Params | None:
        """Run the remaining trials, and return the best settings, or None if all failed."""
        while True:
            with self._open_study() as study:
                if not _get_running_trials(study):
                    self._suggest_trial_batch(study)
                if not _get_running_trials(study):
                    return self._get_best_params(study)
            with self._open_study() as study:
                self._evaluate_trial_batch(study)

    @contextmanager
    def _open_study(self) -> Iterator[optuna.Study]:
        """Open a copy of the study that replaces it on success, so that each batch is atomic."""
        path = self._directory / STUDY
        is_new = not path.exists()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with tempfile.TemporaryDirectory() as temporary_directory:
            temporary_path = Path(temporary_directory, STUDY)
            with wrap_read_errors(path), warnings.catch_warnings():
                warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
                if not is_new:
                    shutil.copyfile(path, temporary_path)
                lock = JournalFileOpenLock(str(temporary_path))  # The default needs symbolic links.
                study = optuna.create_study(
                    storage=JournalStorage(JournalFileBackend(str(temporary_path), lock)),
                    study_name="search",
                    direction="maximize",
                    pruner=optuna.pruners.WilcoxonPruner(p_threshold=PRUNING_ALPHA),
                    load_if_exists=True,
                )
            if is_new:
                self._enqueue_stored_trials(study)
            yield study
            write_atomically(path, temporary_path.read_bytes())

    def _suggest_trial_batch(self, study: optuna.Study) -> None:
        search = self._search
        n_finished = _count_finished_trials(study)
        for number in range(n_finished, min(n_finished + search.trial_batch_size, search.n_trials)):
            # The journal does not store the sampler's RNG state, so each trial is seeded.
            seed = (search.seeds[0] * 100_003 + number) % 2**32
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
                study.sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
            trial = study.ask()
            params: Params = {}
            for key, value_range in search.ranges.items():
                params[key] = value_range.to_setting(value_range.suggest(trial, key))
            for key, values in search.choices.items():
                values_by_label = {format_value(value): value for value in values}
                params[key] = values_by_label[trial.suggest_categorical(key, list(values_by_label))]
            trial.set_user_attr("settings", params)

    def _evaluate_trial_batch(self, study: optuna.Study) -> None:
        trials = [
            Trial(optuna.Trial(study, stored._trial_id), stored.user_attrs["settings"])
            for stored in _get_running_trials(study)
        ]
        self._evaluate_next_seeds(trials, MIN_PRUNING_SEEDS)
        # Complete the most promising trial first: it is the reference for pruning the others.
        trials.sort(key=lambda trial: (trial.has_failed, -sum(trial.scores)))
        self._evaluate_with_pruning(study, trials[:1])
        self._evaluate_with_pruning(study, trials[1:])

    def _evaluate_with_pruning(self, study: optuna.Study, trials: list[Trial]) -> None:
        """Evaluate `trials` on further seeds, until each is complete or pruned."""
        while True:
            trials = [trial for trial in trials if not self._try_finish_trial(study, trial)]
            if not trials:
                return
            self._evaluate_next_seeds(
                trials, max(MIN_SEED_BATCH_SIZE, self._search.trial_batch_size // len(trials))
            )

    def _evaluate_next_seeds(self, trials: list[Trial], n_seeds: int) -> None:
        requests = []
        for trial in trials:
            remaining_seeds = self._search.trial_seeds[len(trial.scores) :]
            requests.append((trial.params, remaining_seeds[:n_seeds]))
        for trial, (_, seeds), scores in zip(
            trials, requests, self._objective(requests), strict=True
        ):
            if scores is None:
                trial.has_failed = True
                continue
            trial.scores += scores
            for seed, score in zip(seeds, scores, strict=True):
                trial.handle.report(score, step=seed)

    def _try_finish_trial(self, study: optuna.Study, trial: Trial) -> bool:
        """Finish `trial` if it has failed, is complete or is pruned. Return whether it finished."""
        if trial.has_failed:
            study.tell(trial.handle, state=TrialState.PRUNED)
        elif len(trial.scores) == len(self._search.trial_seeds) or _should_prune(trial):
            # A pruned trial also reports its mean, which informs the sampler more than its state.
            study.tell(trial.handle, fmean(trial.scores))
        else:
            return False
        self._on_trial_end(_count_finished_trials(study), trial)
        return True

    def _get_best_params(self, study: optuna.Study) -> Params | None:
        n_seeds = len(self._search.trial_seeds)
        complete = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        unpruned = [trial for trial in complete if len(trial.intermediate_values) == n_seeds]
        if not unpruned:
            return None
        params: Params = max(unpruned, key=lambda trial: trial.values).user_attrs["settings"]
        return params

    def _enqueue_stored_trials(self, study: optuna.Study) -> None:
        """Enqueue the settings of stored trials: those of an archived study, or of format 2."""
        for run in list_runs(self._directory / TRIALS):
            if run.config.seed == self._search.seeds[0]:
                study.enqueue_trial(self._get_optuna_params(run), skip_if_exists=True)

    def _get_optuna_params(self, run: Run) -> dict[str, Any]:
        config = run.config
        settings = config.settings.to_dict(config.algo)
        parameters: dict[str, Any] = {}
        for key, value_range in self._search.ranges.items():
            parameters |= value_range.to_optuna_params(key, settings[key])
        for key, values in self._search.choices.items():
            for value in values:
                if config.with_settings({key: value}).settings == config.settings:
                    parameters[key] = format_value(value)
        return parameters


def _should_prune(trial: Trial) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # SciPy warns of ties and of small samples.
        return trial.handle.should_prune()


def _get_running_trials(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    return study.get_trials(deepcopy=False, states=[TrialState.RUNNING])


def _count_finished_trials(study: optuna.Study) -> int:
    return len(study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.PRUNED]))
