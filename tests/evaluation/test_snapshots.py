"""`--save-freq` and `--load-checkpoint`."""

import numpy as np
import pytest

from mountaincar_ppo import InputError, evaluate, load_policy, train
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training.worker import train_run
from tests.helpers import SMALL_SETTINGS, create_config, train_in_process
from tests.interruption import train_until


def create_snapshot_config(algo):
    return create_config(algo, n_timesteps=384, **SMALL_SETTINGS).model_copy(
        update={"save_freq": 100}
    )


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    log_directory = tmp_path_factory.mktemp("run_directory")
    (path,) = train(
        "inhouse",
        n_timesteps=384,
        save_freq=100,
        hyperparams=SMALL_SETTINGS,
        log_folder=log_directory,
    )
    return path


@pytest.mark.parametrize("algo", ["inhouse", "ppo"])
def test_snapshot_equals_final_model_of_shorter_run_after_resume(tmp_path, algo):
    (run,) = create_runs(tmp_path, [create_snapshot_config(algo)])
    train_until(run, 192, 256)
    assert train_run(run.path) is None
    assert run.list_snapshot_steps() == [128, 256, 320]
    shorter_run = train_in_process(tmp_path, algo, n_timesteps=256, **SMALL_SETTINGS)
    for step in (200, 256):
        np.testing.assert_equal(
            load_policy(run.path, checkpoint=step).model, load_policy(shorter_run.path).model
        )


def test_load_checkpoint_all_evaluates_snapshots_then_final_model(run_directory):
    rows = evaluate(run_directory, load_checkpoint="all")
    names = ["snapshot_128", "snapshot_256", "snapshot_320", "final"]
    assert [row["model"] for row in rows] == names
    assert rows[-1]["shaped_return"] == pytest.approx(Run(run_directory).summary.eval.shaped_return)
    assert evaluate(run_directory, load_checkpoint="256") == [rows[1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"load_checkpoint": 150}, "no snapshot at step 150; the nearest are at 128, 256, 320"),
        ({"load_checkpoint": "last"}, "takes a step or all"),
        ({"load_checkpoint": 128, "load_best": True}, "mutually exclusive"),
        ({"load_checkpoint": "all", "export_onnx": "never.onnx"}, "one snapshot"),
    ],
)
def test_invalid_load_checkpoint_is_rejected(run_directory, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(run_directory, **options)


def test_missing_snapshots_error_names_save_freq(trained_runs):
    with pytest.raises(InputError, match="no snapshots; train with --save-freq"):
        evaluate(trained_runs["inhouse"], load_checkpoint="all")


def test_excessive_snapshot_count_is_rejected(tmp_path):
    with pytest.raises(InputError, match="over the limit of 10,000"):
        train("inhouse", n_timesteps=10**9, save_freq=1, log_folder=tmp_path)
