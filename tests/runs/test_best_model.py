"""Periodic evaluations that are deferred until the end of training."""

import numpy as np

from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.training.worker import train_run
from tests.helpers import create_config, read_scalars
from tests.interruption import train_until


def test_pending_evaluations_survive_resume(tmp_path):
    config = create_config(
        env="tests.stateful_envs:PointEnv-v0", n_timesteps=768, n_steps=64, n_envs=1, net_arch=[4]
    )
    # An evaluation takes 5 episodes of 8 steps. A fifth of the steps allows one per 200.
    config = config.model_copy(update={"eval_freq": 64, "max_eval_fraction": 0.2})
    uninterrupted, interrupted = create_runs(tmp_path, [config, config])
    assert train_run(uninterrupted.path) is None
    train_until(interrupted, checkpoint_step=256, crash_step=448)
    train_until(interrupted, checkpoint_step=512, crash_step=576)
    assert "eval/mean_reward" not in read_scalars(interrupted.path)
    assert not (interrupted.path / "best.npz").exists()
    assert train_run(interrupted.path) is None

    evaluations = read_scalars(interrupted.path)["eval/mean_reward"]
    assert [step for step, _ in evaluations] == [256, 448, 640, 768]
    assert evaluations == read_scalars(uninterrupted.path)["eval/mean_reward"]
    assert len({mean_return for _, mean_return in evaluations}) == 4
    np.testing.assert_equal(
        interrupted.read_arrays("best.npz"), uninterrupted.read_arrays("best.npz")
    )
