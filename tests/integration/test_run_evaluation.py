"""The evaluations of a run: periodic, final, and by evaluate.py."""

import json
from collections import Counter

import numpy as np
import pytest
from gymnasium.envs.classic_control import Continuous_MountainCarEnv
from PIL import Image

from mountaincar_ppo import InputError, evaluate, load_policy
from mountaincar_ppo.config.run_config import MAX_SEED
from mountaincar_ppo.envs.policy_evaluation import EVALUATION_SEED
from mountaincar_ppo.inhouse.trainer import InhouseTrainer
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training.worker import train_run
from tests.helpers import (
    SMALL_SETTINGS,
    RecordingCallback,
    create_config,
    create_trainer,
    read_scalars,
    run_command,
    train_in_process,
)


def test_best_model_has_highest_return_and_matching_statistics(tmp_path, monkeypatch):
    options = SMALL_SETTINGS | {"n_timesteps": 256, "eval_freq": 64, "tanh_mean": False}
    model = create_trainer(create_config(**options)).get_parameters()
    model["action_net.weight"][:] = 0

    def learn_constant_actions(_, callback):
        for update, action in enumerate([0.5, 0.2, 0.3, 0.4], start=1):
            model["action_net.bias"][:] = action
            model["obs_rms.count"] = np.array(update)
            callback.on_update_end(64 * update, {"train/std": 1.0})
        return 256

    monkeypatch.setattr(InhouseTrainer, "learn", learn_constant_actions)
    monkeypatch.setattr(InhouseTrainer, "get_parameters", lambda _: model)
    run = train_in_process(tmp_path, **options)

    best = load_policy(run.path, best=True).model
    final = load_policy(run.path).model
    assert (best["action_net.bias"], best["obs_rms.count"]) == pytest.approx((0.2, 2))
    assert (final["action_net.bias"], final["obs_rms.count"]) == pytest.approx((0.4, 4))
    # Each of the 50 steps costs 0.1 + 0.1 × action².
    expected_points = [(64, -6.25), (128, -5.2), (192, -5.45), (256, -5.8)]
    points = read_scalars(run.path)["eval/mean_reward"]
    np.testing.assert_allclose(points, expected_points, rtol=1e-6)
    assert run.summary.eval.shaped_return == pytest.approx(-5.8)
    assert evaluate(run.path, load_best=True, episodes=2)[0]["shaped_return"] == pytest.approx(-5.2)


@pytest.mark.parametrize(("seed", "n_envs"), [(0, 2), (MAX_SEED, 1024)])
def test_training_selection_and_final_evaluation_use_disjoint_seeds(
    tmp_path, monkeypatch, seed, n_envs
):
    config = create_config(seed=seed, n_envs=n_envs, n_steps=2, n_timesteps=4 * n_envs, n_epochs=1)
    seeds = []
    original_reset = Continuous_MountainCarEnv.reset

    def record_reset(env, *, seed=None, options=None):
        if seed is not None:
            seeds.append(seed)
        return original_reset(env, seed=seed, options=options)

    def count_run_seeds(eval_freq):
        fields = {"eval_freq": eval_freq, "max_eval_fraction": None, "final_eval_episodes": 10}
        (run,) = create_runs(tmp_path, [config.model_copy(update=fields)])
        seeds.clear()
        assert train_run(run.path) is None
        return Counter(seeds)

    # Each stage adds one kind of episode. Subtracting counts retains a seed that is used again.
    monkeypatch.setattr(Continuous_MountainCarEnv, "reset", record_reset)
    create_trainer(config).learn(RecordingCallback())
    training = Counter(seeds)
    final_evaluation = count_run_seeds(eval_freq=None) - training
    selection = count_run_seeds(eval_freq=2 * n_envs) - training - final_evaluation

    assert (len(training), len(final_evaluation), len(selection)) == (n_envs, 10, 5)
    assert not training & final_evaluation
    assert not training & selection
    assert not selection & final_evaluation


def test_final_evaluation_ignores_timeout_is_terminal_and_timeout_bonus(tmp_path):
    run = train_in_process(
        tmp_path, preset="listing", n_timesteps=64, timeout_bonus=100, **SMALL_SETTINGS
    )
    result = run.summary.eval
    assert result.success_rate == 0
    assert result.raw_return - result.shaped_return == pytest.approx(50 * 0.1)


def test_evaluate_command_reproduces_summary(trained_runs):
    log_directory = trained_runs["ppo"].parents[2]
    results = json.loads(run_command("evaluate", "-f", log_directory, "--json").stdout)
    for result, (algo, run_directory) in zip(results, trained_runs.items(), strict=True):
        assert result["algo"] == algo
        assert Run(run_directory).summary.eval.to_row().items() <= result.items()


def test_stochastic_evaluation_is_reproducible_across_processes(trained_runs):
    run_directory = trained_runs["ppo"]
    arguments = ["--stochastic", "--json", "--seed", EVALUATION_SEED]
    (command_result,) = json.loads(run_command("evaluate", run_directory, *arguments).stdout)
    assert evaluate(run_directory, stochastic=True, seed=EVALUATION_SEED) == [command_result]
    assert command_result["raw_return"] != Run(run_directory).summary.eval.raw_return


def test_gif_is_written_without_display(trained_runs, tmp_path, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    path = tmp_path / "car.gif"
    run_command("evaluate", trained_runs["inhouse"], "--stochastic", "--gif", path)
    with Image.open(path) as gif:
        assert gif.size == (600, 444)
        assert 20 < gif.n_frames <= 51


def test_render_failure_raises_input_error(trained_runs, tmp_path, monkeypatch):
    def raise_render_error(_):
        raise RuntimeError("no OpenGL")

    monkeypatch.setattr(Continuous_MountainCarEnv, "render", raise_render_error)
    with pytest.raises(InputError, match=r"could not be rendered .*no OpenGL"):
        evaluate(trained_runs["inhouse"], episodes=1, gif=tmp_path / "car.gif")
