"""The `callback` setting and the `callback=` argument, from `train` to the logs."""

import json

import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Image

from mountaincar_ppo import InputError, TrainingError, evaluate, resume, train
from mountaincar_ppo.runs.discovery import find_runs
from mountaincar_ppo.runs.run import Run
from tests.helpers import (
    SMALL_SETTINGS,
    assert_same_result,
    read_scalars,
    run_command,
    to_hyperparams_args,
)

pytestmark = pytest.mark.usefixtures("in_process")

SB3_CALLBACKS = "stable_baselines3.common.callbacks"
OPTIONS = {"n_timesteps": 128, "hyperparams": SMALL_SETTINGS, "final_eval_episodes": 1, "jobs": 1}


class SpyCallback(BaseCallback):
    def __init__(self, should_fail=False):
        super().__init__()
        self.should_fail = should_fail

    def _on_step(self):
        assert not self.should_fail, "injected failure"
        self.logger.record("spy/calls", self.n_calls)
        self.logger.record("spy/episodes", len(self.model.ep_info_buffer))
        return True

    def _on_training_end(self):
        self.logger.record("spy/image", Image(np.zeros((2, 2, 3)), "HWC"))


def test_callback_logs_to_tensorboard_without_affecting_training(tmp_path):
    names = [f"{__name__}.SpyCallback", "examples.rightmost_callback.Rightmost"]
    (reference_path,) = train("ppo", log_folder=tmp_path, **OPTIONS)
    (object_path,) = train("ppo", callback=SpyCallback(), log_folder=tmp_path, **OPTIONS)
    named_path, inhouse_path = train(callback=names, log_folder=tmp_path, **OPTIONS)
    for path in (named_path, object_path):
        assert_same_result(path, reference_path)
        scalars = read_scalars(path)
        assert scalars["spy/calls"] == [(64, 64), (128, 128)]
        assert scalars["spy/episodes"] == [(64, 1), (128, 2)]
        assert scalars["train/loss"] == read_scalars(reference_path)["train/loss"]
        assert "spy/image" in scalars
    assert -0.6 < read_scalars(named_path)["car/rightmost"][0][1] < 0.45
    assert Run(inhouse_path).config.settings.callback == ()


def test_sb3_callbacks_save_checkpoints_and_stop_training(tmp_path):
    checkpoint_kwargs = {"save_freq": 64, "save_path": "{run}/saved", "save_vecnormalize": True}
    callbacks = [
        {f"{SB3_CALLBACKS}.CheckpointCallback": checkpoint_kwargs},
        {f"{SB3_CALLBACKS}.StopTrainingOnMaxEpisodes": {"max_episodes": 3}},
    ]
    hyperparams = to_hyperparams_args(SMALL_SETTINGS | {"callback": json.dumps(callbacks)})
    arguments = ["-n", 640, "--final-eval-episodes", 1, "-f", tmp_path, *hyperparams]
    assert "Callbacks apply" in run_command("train", *arguments).stdout
    runs = {run.config.algo: run for run in find_runs(tmp_path)}
    assert (runs["ppo"].summary.timesteps, runs["ppo"].summary.episodes) == (150, 3)
    assert runs["inhouse"].summary.timesteps == 640
    assert evaluate(runs["ppo"].path / "saved/rl_model_128_steps.zip", trust=True, episodes=1)


def test_resume_requires_callback_object_again(tmp_path):
    with pytest.raises(TrainingError, match=r"(?s)injected failure.*\(in SpyCallback._on_step\)"):
        train("ppo", callback=SpyCallback(should_fail=True), log_folder=tmp_path, **OPTIONS)
    with pytest.raises(InputError, match="`callback=`"):
        resume(tmp_path)
    (run_directory,) = resume(tmp_path, callback=SpyCallback())
    assert "spy/calls" in read_scalars(run_directory)


@pytest.mark.parametrize(
    ("callback", "expected_message"),
    [
        (f"{__name__}.SpiCallback", "SpiCallback'; did you mean 'SpyCallback'"),
        ({f"{__name__}.SpyCallback": {"size": 1}}, "SpyCallback could not be built: .*'size'"),
        ("pathlib.Path", "must return a BaseCallback"),
    ],
)
def test_train_rejects_invalid_callback_before_creating_run(tmp_path, callback, expected_message):
    with pytest.raises(InputError, match=expected_message):
        train(hyperparams={"callback": callback}, log_folder=tmp_path / "logs")
    assert not (tmp_path / "logs").exists()
