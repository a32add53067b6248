import numpy as np
import pytest

from mountaincar_ppo import InputError
from mountaincar_ppo.reports.training_metrics import read_training_metrics
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.runs.tensorboard import encode_scalars_event, list_event_files
from tests.helpers import ROOT, read_scalars

PPO_TAGS = {
    "Policy loss": "train/policy_gradient_loss",
    "Value loss": "train/value_loss",
    "KL divergence": "train/approx_kl",
    "Explained variance": "train/explained_variance",
}


def assert_matches_tensorboard_loader(directory, tags):
    expected = read_scalars(directory)
    curves = read_training_metrics(Run(directory))
    assert curves.keys() == tags.keys()
    for metric, tag in tags.items():
        np.testing.assert_array_equal(np.transpose(curves[metric]), expected[tag])


@pytest.mark.parametrize("version", [1, 2, 3, 4])
@pytest.mark.parametrize("algo", ["ppo", "inhouse"])
def test_metrics_of_stored_formats_match_tensorboard_loader(version, algo):
    directory = ROOT / f"tests/fixtures/format_{version}/{algo}_finished"
    assert_matches_tensorboard_loader(directory, PPO_TAGS)


def test_metrics_of_new_runs_match_tensorboard_loader(trained_runs):
    assert_matches_tensorboard_loader(trained_runs["ppo"], PPO_TAGS)
    assert_matches_tensorboard_loader(trained_runs["inhouse"], PPO_TAGS)
    trpo_tags = PPO_TAGS | {"KL divergence": "train/kl_divergence_loss"}
    del trpo_tags["Policy loss"]
    assert_matches_tensorboard_loader(trained_runs["trpo"], trpo_tags)


def test_long_log_is_sampled_and_truncated_record_is_ignored(copy_run):
    run = Run(copy_run("inhouse"))
    events = [
        encode_scalars_event(step, {"train/critic_loss": step, "train/actor_loss": np.nan})
        for step in range(2501)
    ]
    list_event_files(run.path)[0].write_bytes(b"".join(events)[:-3])

    ((metric, (steps, values)),) = read_training_metrics(run).items()

    assert (metric, len(steps), steps[0], steps[-1]) == ("Value loss", 1000, 0, 2499)
    np.testing.assert_array_equal(values, steps)


def test_corrupt_event_is_rejected(copy_run):
    run = Run(copy_run("inhouse"))
    event = encode_scalars_event(1, {"train/value_loss": 1})
    list_event_files(run.path)[0].write_bytes(event[:12] + b"\xff" * 11 + event[23:])
    with pytest.raises(InputError, match=r"events\.out\.tfevents\.\S+ is corrupt"):
        read_training_metrics(run)
