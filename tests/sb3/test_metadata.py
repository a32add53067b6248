"""A zip file that a run saves evaluates like the same weights in that run."""

import shutil

import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from callbacks import AfterUpdateCallback
from mountaincar_ppo import InputError, evaluate
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.sb3.metadata import ATTRIBUTE
from mountaincar_ppo.training.worker import train_run
from tests.helpers import MOUNTAIN_CAR, SMALL_SETTINGS, create_config, get_nonconforming_env_id
from tests.interruption import train_until

pytestmark = pytest.mark.usefixtures("in_process")

CHECKPOINT_CALLBACK = "stable_baselines3.common.callbacks.CheckpointCallback"
RESULT_KEYS = ("shaped_return", "raw_return", "length")


class SaveAfterUpdateCallback(AfterUpdateCallback):
    """Saves at the same moment as `--save-freq`, so that both files hold the same parameters."""

    def __init__(self, directory):
        super().__init__(lambda step, _: self.model.save(f"{directory}/saved_{step}.zip"))


def train_with_resume(log_directory, callback, algo="ppo", **settings):
    """Train for 256 steps with a snapshot after every update, resuming at step 128."""
    config = create_config(algo, n_timesteps=256, callback=callback, **SMALL_SETTINGS | settings)
    config = config.model_copy(update={"save_freq": 64, "final_eval_episodes": 2})
    (run,) = create_runs(log_directory, [config])
    train_until(run, checkpoint_step=128, crash_step=128 + 64)
    assert train_run(run.path) is None
    return run


def evaluate_results(path, **options):
    (row,) = evaluate(path, trust=True, episodes=2, **options)
    return [row[key] for key in RESULT_KEYS]


@pytest.fixture(scope="module")
def checkpointed_run(tmp_path_factory):
    """The manual's example. The learning rate is so low that only the statistics change."""
    callback = {CHECKPOINT_CALLBACK: {"save_freq": 64, "save_path": "{run}"}}
    return train_with_resume(tmp_path_factory.mktemp("logs"), callback, learning_rate=1e-12)


@pytest.mark.filterwarnings("ignore:.*resume at step")
@pytest.mark.parametrize("step", [64, 256], ids=["before_resume", "after_resume"])
def test_checkpoint_callback_zip_matches_snapshot(checkpointed_run, tmp_path, step):
    expected = evaluate_results(checkpointed_run.path, load_checkpoint=step)
    path = checkpointed_run.path / f"rl_model_{step}_steps.zip"
    assert evaluate_results(path) == pytest.approx(expected, abs=1e-4)
    assert evaluate_results(shutil.copy(path, tmp_path)) == pytest.approx(expected, abs=1e-4)
    assert evaluate_results(path, vec_normalize="none") != pytest.approx(expected, abs=1e-2)


@pytest.mark.filterwarnings("ignore:.*resume at step")
@pytest.mark.parametrize(
    "settings",
    [
        {"normalize": "reward"},
        {"normalize": False},
        {"algo": "ppo_lstm", "lstm_hidden_size": 4, "n_envs": 1},
        {
            "env": get_nonconforming_env_id("ThermostatEnv"),
            "env_wrapper": "gymnasium.wrappers.TimeAwareObservation",
        },
    ],
    ids=str,
)
def test_custom_callback_zip_and_model_zip_match_run(tmp_path, settings):
    callback = {f"{__name__}.SaveAfterUpdateCallback": {"directory": "{run}"}}
    run = train_with_resume(tmp_path, callback, **settings)
    expected = pytest.approx(evaluate_results(run.path), abs=1e-4)
    assert evaluate_results(run.path / "saved_256.zip") == expected
    assert evaluate_results(run.path / "model.zip") == expected


@pytest.mark.parametrize("is_in_run", [True, False])
def test_older_checkpoint_without_statistics_is_rejected(checkpointed_run, tmp_path, is_in_run):
    model = PPO.load(checkpointed_run.path / "rl_model_256_steps.zip", device="cpu")
    assert model._last_original_obs is not None
    model._last_original_obs = None  # As after a resume in version 0.6.0.
    directory = tmp_path / "run"
    if is_in_run:
        shutil.copytree(checkpointed_run.path, directory)
    directory.mkdir(exist_ok=True)
    model.save(directory / "older.zip", exclude=[ATTRIBUTE])
    with pytest.raises(InputError, match=r"older\.zip.*--vec-normalize FILE"):
        evaluate(directory / "older.zip", trust=True)


def test_metadata_is_ignored_after_further_training(checkpointed_run, tmp_path):
    path = checkpointed_run.path / "rl_model_64_steps.zip"
    PPO.load(path, make_vec_env(MOUNTAIN_CAR), device="cpu").learn(64).save(tmp_path / "tuned.zip")
    with pytest.raises(InputError, match="--vec-normalize"):
        evaluate(tmp_path / "tuned.zip", trust=True)


def test_export_matches_run(trained_runs, tmp_path):
    evaluate(trained_runs["inhouse"], export_sb3=tmp_path)
    expected = evaluate_results(trained_runs["inhouse"])
    assert evaluate_results(tmp_path) == pytest.approx(expected, abs=1e-4)
