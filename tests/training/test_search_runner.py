"""Searches on a fake pool, which computes each run's return from its settings."""

import json
import shlex
import shutil

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

from mountaincar_ppo import InputError, TrainingError, results, resume, train
from mountaincar_ppo.config.presets import Presets
from mountaincar_ppo.envs.policy_evaluation import EvaluationResult
from mountaincar_ppo.runs import code_version
from mountaincar_ppo.runs.code_version import CodeVersion
from mountaincar_ppo.runs.discovery import find_runs
from mountaincar_ppo.runs.file_utils import lock_directory
from mountaincar_ppo.runs.run import Summary
from mountaincar_ppo.training import executor, search_config
from mountaincar_ppo.training.pool import JobResult, Pool
from tests.helpers import (
    MOUNTAIN_CAR,
    ROOT,
    SMALL_SETTINGS,
    get_probe_env_id,
    run_command,
    to_hyperparams_args,
)

SEARCH_OPTIONS = {"sweep": {"ent_coef": "0..1"}, "optimize": True, "n_trials": 9}


class FakePool(Pool):
    """A pool whose return peaks at `ent_coef` 0.7, and whose runs diverge above 0.9.

    If `inject_failure` returns a `JobResult`, that replaces the job's result.
    """

    size = 2

    def __init__(self):
        self.n_started, self.inject_failure = 0, lambda job_number, run: None

    def close(self):
        pass

    def _start_job(self, job):
        self.n_started += 1
        return self.n_started

    def _wait_for_jobs(self, handles):
        pass

    def _stop_jobs(self, running):
        pass

    def _poll_job(self, handle, job, wait_seconds):
        run, settings = job.run, job.run.config.settings
        if job_result := self.inject_failure(handle, run):
            return job_result
        version = CodeVersion(
            training=code_version.compute_trainer_checksums(run.config.algorithm.is_inhouse)
        )
        run.write("code_version.json", version.model_dump_json().encode())
        if settings.ent_coef > 0.9:
            run.fail("divergence", "NaN")
            return JobResult("NaN")
        score = -abs(settings.ent_coef - 0.7) + run.config.seed % 3 / 100
        # The training task ranks the trials in reverse order, and must be ignored.
        training_result, evaluation_result = (
            EvaluationResult(value, value, 1, None, 1, 1, 0, 100) for value in (-score, score)
        )
        metrics = {"timesteps": 1, "train_seconds": 1, "episodes": 0}
        run.finish(
            Summary(
                **run.config.get_identity(),
                **metrics,
                eval=training_result,
                eval_on_preset_task=evaluation_result,
            )
        )
        return JobResult()


@pytest.fixture(autouse=True)
def reduce_seed_counts(monkeypatch):
    monkeypatch.setattr(search_config, "HELD_OUT_SEEDS", 3)
    monkeypatch.setattr(search_config, "TRIAL_SEEDS", 6)


@pytest.fixture
def pool(monkeypatch):
    pool = FakePool()
    monkeypatch.setattr(executor, "LocalPool", lambda jobs: pool)
    return pool


def load_trials(directory):
    (path,) = directory.glob("search_*/study.log")
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(path)))
    trials = optuna.load_study(study_name=None, storage=storage).trials
    return [
        (trial.user_attrs["settings"], trial.state, trial.intermediate_values) for trial in trials
    ]


def load_best_settings(directory):
    (path,) = directory.glob("search_*/winner.yml")
    return Presets(MOUNTAIN_CAR, path).get_settings("found", "inhouse")


def test_search_selects_best_trial_and_prunes_poor_ones(tmp_path, pool):
    train(log_folder=tmp_path, **SEARCH_OPTIONS)
    trials = load_trials(tmp_path)
    ent_coefs = [params["ent_coef"] for params, *_ in trials]
    assert len(ent_coefs) == 9
    assert load_best_settings(tmp_path).ent_coef == min(
        ent_coefs, key=lambda value: abs(value - 0.7)
    )
    assert 4 in {len(scores) for *_, scores in trials}
    assert pool.n_started == len(list(tmp_path.rglob("config.yml"))) < 9 * 6 + 6
    # The trial seeds are biased by the selection, so only held-out seeds are reported.
    assert sorted(row["seed"] for row in results(tmp_path)) == [1000, 1000, 1001, 1001, 1002, 1002]
    assert resume(tmp_path) == []


def test_interrupted_search_equals_uninterrupted_search(tmp_path, pool):
    train(log_folder=tmp_path / "uninterrupted", **SEARCH_OPTIONS)
    n_runs, pool.n_started = pool.n_started, 0

    def inject_failure(job_number, run):
        if job_number in (10, 35):
            raise KeyboardInterrupt
        return JobResult(exit_reason="Killed") if job_number % 7 == 0 else None

    pool.inject_failure = inject_failure
    with pytest.raises(KeyboardInterrupt):
        train(log_folder=tmp_path / "interrupted", **SEARCH_OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        resume(tmp_path / "interrupted")
    train(log_folder=tmp_path / "interrupted", **SEARCH_OPTIONS)
    assert load_trials(tmp_path / "interrupted") == load_trials(tmp_path / "uninterrupted")
    assert load_best_settings(tmp_path / "interrupted") == load_best_settings(
        tmp_path / "uninterrupted"
    )
    assert len(list(tmp_path.glob("interrupted/**/config.yml"))) == n_runs


@pytest.mark.parametrize(
    "job_result", [JobResult(cancel_reason="no scheduler"), JobResult("KeyError: 'x'")]
)
def test_search_is_resumable_after_non_divergence_failure(tmp_path, pool, job_result):
    pool.inject_failure = lambda job_number, run: job_result if job_number > 5 else None
    with pytest.raises(TrainingError, match=r"no scheduler|KeyError"):
        train(log_folder=tmp_path, **SEARCH_OPTIONS)
    assert not list(tmp_path.glob("*/winner.yml"))
    pool.inject_failure = lambda job_number, run: None
    assert len(resume(tmp_path)) == 6


def test_resume_keeps_suggestions_when_sampler_changes(tmp_path, pool, monkeypatch):
    pool.inject_failure = lambda job_number, run: JobResult("stop")
    with pytest.raises(TrainingError):
        train(log_folder=tmp_path, **SEARCH_OPTIONS)
    first_batch = [params for params, *_ in load_trials(tmp_path)]
    pool.inject_failure = lambda job_number, run: None
    monkeypatch.setattr("optuna.samplers.TPESampler", lambda **_: optuna.samplers.RandomSampler(9))
    resume(tmp_path)
    assert [params for params, *_ in load_trials(tmp_path)[:6]] == first_batch


@pytest.mark.usefixtures("pool")
def test_preset_is_not_saved_without_significant_improvement(tmp_path):
    with pytest.warns(UserWarning, match="not significantly better"):
        train(
            log_folder=tmp_path, hyperparams={"ent_coef": 0.7}, **SEARCH_OPTIONS | {"n_trials": 2}
        )
    assert not list(tmp_path.glob("*/winner.yml"))
    assert resume(tmp_path) == []


@pytest.mark.usefixtures("pool")
def test_search_raises_if_all_trials_diverge(tmp_path):
    with pytest.raises(TrainingError, match="Every trial failed"):
        train(log_folder=tmp_path, sweep={"ent_coef": "1..2"}, optimize=True, n_trials=1)


@pytest.mark.parametrize("algo", ["inhouse", "trpo"])
@pytest.mark.filterwarnings("ignore:The best trial is not")
@pytest.mark.usefixtures("pool")
def test_search_without_sweep_uses_default_search_space(tmp_path, algo):
    train(algo, log_folder=tmp_path, optimize=True, n_trials=1)
    ((params, *_),) = load_trials(tmp_path)
    assert {"learning_rate", "gamma"} <= params.keys()
    assert ("n_epochs" in params) == (algo == "inhouse")


def test_resume_rejects_untrusted_code_in_search_space(tmp_path, pool):
    pool.inject_failure = lambda job_number, run: JobResult("stop")
    sweep = {"env_wrapper": [[], "examples.energy_shaping.EnergyShaping"]}
    with pytest.raises(TrainingError):
        train(sweep=sweep, optimize=True, n_trials=1, log_folder=tmp_path)
    with pytest.raises(InputError, match=r"would run env_wrapper:\[examples"):
        resume(tmp_path)


@pytest.mark.filterwarnings("ignore:The best trial is not")
@pytest.mark.usefixtures("pool")
def test_format_2_search_resumes_with_stored_trials(tmp_path):
    logs = shutil.copytree(ROOT / "tests/fixtures/format_2_search", tmp_path / "logs")
    (directory,) = logs.iterdir()
    stored = {run.config.settings for run in find_runs(directory / "trials")}
    fields = json.loads((directory / "search.json").read_text())
    sweep = {"gamma": "0.9..0.999", "learning_rate": "lin_1e-4..1e-2", "init": ["sb3", "torch"]}
    options = {"hyperparams": fields["overrides"], "n_timesteps": 64, "eval_freq": 0}
    train(sweep=sweep, optimize=True, n_trials=3, log_folder=logs, **options)

    runs = find_runs(directory / "trials")
    assert {run.config.settings for run in runs} == stored
    assert [run.config.seed for run in runs].count(0) == 3 + 2  # Two had finished.
    assert (directory / "verdict.json").exists()


def test_search_prints_run_count_and_valid_train_command(tmp_path):
    settings = SMALL_SETTINGS | {"learning_rate": 1e-9, "max_episode_steps": 1, "n_epochs": 8}
    options = (
        "--env",
        get_probe_env_id("Match"),
        "-n",
        256,
        "--final-eval-episodes",
        20,
        "--eval-freq",
        0,
        *to_hyperparams_args(settings),
        "-f",
        tmp_path,
    )
    counts = "--n-trials", 1, "--n-trial-seeds", 3
    sweep = "--optimize", *counts, "--sweep", "learning_rate:1e-2..2e-2"
    output = run_command("train", *options, *sweep).stdout
    assert "up to 15 runs" in output
    assert "The search took 15 runs" in output
    _, _, *arguments = shlex.split(output.partition("Train it with:")[2])
    assert (
        "found: time limit 1" in run_command("train", *arguments, "-f", tmp_path / "again").stdout
    )


def test_study_maximizes_return_and_excludes_held_out_seeds(tmp_path, pool):
    train(log_folder=tmp_path, seed=998, **SEARCH_OPTIONS)
    (path,) = tmp_path.glob("search_*/study.log")
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(path)))
    best = optuna.load_study(study_name=None, storage=storage).best_trial
    assert best.user_attrs["settings"]["ent_coef"] == load_best_settings(tmp_path).ent_coef
    assert sorted(best.intermediate_values) == list(range(998, 1004))
    assert {row["seed"] for row in results(tmp_path)} == {1004, 1005, 1006}


def test_finished_search_is_kept_after_code_edit(tmp_path, pool, monkeypatch):
    for checksum, n_searches in (("old", 1), ("old", 1), ("new", 2)):
        monkeypatch.setattr(code_version, "compute_trainer_checksums", lambda _: {"a/": checksum})  # noqa: B023
        train(log_folder=tmp_path, **SEARCH_OPTIONS | {"n_trials": 2})
        assert len(list(tmp_path.glob("search_*"))) == n_searches


def fail_with_memory_error(run):
    run.fail("infrastructure", "MemoryError")
    return JobResult("MemoryError")


@pytest.mark.parametrize(
    "fail_job", [lambda run: JobResult(exit_reason="Killed"), fail_with_memory_error]
)
def test_search_retries_run_after_infrastructure_failure(tmp_path, pool, fail_job):
    pool.inject_failure = lambda job_number, run: fail_job(run) if job_number == 3 else None
    assert len(train(log_folder=tmp_path, **SEARCH_OPTIONS)) == 6
    assert pool.n_started == len(list(tmp_path.rglob("config.yml"))) + 1


@pytest.mark.filterwarnings("ignore:The best trial is not")
@pytest.mark.usefixtures("pool")
def test_format_4_search_resumes_with_its_suggestions(tmp_path):
    logs = shutil.copytree(ROOT / "tests/fixtures/format_4_search", tmp_path / "logs")
    suggestions = [params for params, *_ in load_trials(logs)]
    stored_study = next(logs.glob("*/study.log")).read_bytes()
    assert len(resume(logs)) == 6
    assert [params for params, *_ in load_trials(logs)] == suggestions
    assert next(logs.glob("*/study_2.log")).read_bytes() == stored_study


def test_search_never_mixes_code_versions(tmp_path, pool, monkeypatch):
    def edit_trainer(job_number, run):
        if job_number == 3:
            monkeypatch.setattr(code_version, "compute_trainer_checksums", lambda _: {"a/": "new"})

    pool.inject_failure = edit_trainer
    with pytest.raises(TrainingError, match="code changed during the search"):
        train(log_folder=tmp_path, **SEARCH_OPTIONS)
    resume(tmp_path)
    (path,) = tmp_path.glob("*/code_version.json")
    assert json.loads(path.read_text())["training"] == {"a/": "new"}
    assert len(load_trials(tmp_path)) == 9


def test_search_json_keeps_stored_keys(tmp_path):
    (fixture,) = (ROOT / "tests/fixtures/format_4_search").iterdir()
    search = search_config.Search.load(fixture)
    search.save(tmp_path, {}, pool_size=9)
    expected = json.loads((fixture / "search.json").read_text())
    actual = json.loads((tmp_path / "search.json").read_text())
    assert actual | {"start": None} == expected | {
        "start": None,
        "round_size": 9,
        "n_trial_seeds": None,
    }
    assert search_config.Search.load(tmp_path) == search
    assert search.find_directory(fixture.parent) == fixture


def test_identical_concurrent_search_is_rejected(tmp_path, pool):
    train(log_folder=tmp_path, **SEARCH_OPTIONS)
    (directory,) = tmp_path.glob("search_*")
    with lock_directory(directory), pytest.raises(InputError, match="another process"):
        train(log_folder=tmp_path, **SEARCH_OPTIONS)
    assert (directory / "winner.yml").exists()
