"""The stand-alone callbacks in a plain SB3 script."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from callbacks import AfterUpdateCallback, ClipStoredActionsCallback, EpisodeReturnCallback
from mountaincar_ppo.envs.mountain_car import AlternateStartNearGoal
from tests.helpers import MOUNTAIN_CAR, RecordingCallback, read_scalars
from wrappers import StepPenalty, make_env


def create_ppo(**options):
    envs = DummyVecEnv([lambda: make_env(max_episode_steps=10)] * 2)
    return PPO(
        "MlpPolicy", envs, n_steps=16, batch_size=32, n_epochs=1, seed=0, device="cpu", **options
    )


class FullThrottle(gym.ActionWrapper):
    """Replaces every action with 1, so that episode step's raw reward is −0.1."""

    def action(self, action):
        return np.ones(1, np.float32)


def make_base_env():
    return FullThrottle(gym.make(MOUNTAIN_CAR, max_episode_steps=10))


def make_penalized_env():
    return StepPenalty(make_base_env())


def collect_episodes(env, *budgets, algorithm=PPO):
    """Call `learn` once per budget, with a new callback. Return (step, return, length) tuples."""
    recorder = RecordingCallback()
    options = {"n_steps": 8, "n_epochs": 1} if algorithm is PPO else {"buffer_size": 99}
    model = algorithm("MlpPolicy", env, batch_size=8, device="cpu", **options)
    for budget in budgets:
        model.learn(
            budget, EpisodeReturnCallback(recorder.on_episode_end), reset_num_timesteps=False
        )
    return [
        (step, pytest.approx(episode["r"], abs=1e-5), episode["l"])
        for step, episode in recorder.episodes
    ]


@pytest.mark.parametrize(
    "env_fn",
    [
        make_penalized_env,  # SB3 adds an outer Monitor.
        lambda: make_vec_env(make_base_env, wrapper_class=StepPenalty),  # Inner Monitor.
        lambda: DummyVecEnv([make_penalized_env]),  # No Monitor.
        lambda: VecMonitor(VecNormalize(DummyVecEnv([make_penalized_env]))),
        lambda: gym.wrappers.NormalizeReward(make_penalized_env()),
        lambda: StepPenalty(FullThrottle(make_env(step_penalty=0.04, max_episode_steps=10)), 0.06),
    ],
)
def test_return_sums_shaped_rewards_before_normalization(env_fn):
    assert collect_episodes(env_fn(), 24) == [(10, -2, 10), (20, -2, 10)]


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_episode_continues_across_learn_calls(algorithm):
    assert collect_episodes(make_penalized_env(), 8, 8, 8, algorithm=algorithm) == [
        (10, -2, 10),
        (20, -2, 10),
    ]


def collect_episodes_with_interruptions(env, use_env):
    """Call `learn` three times, each followed by `use_env(model)`. Return (return, length) rows."""
    recorder = RecordingCallback()
    model = PPO("MlpPolicy", env, n_steps=16, batch_size=16, n_epochs=1, device="cpu")
    for _ in range(3):
        model.learn(16, EpisodeReturnCallback(recorder.on_episode_end), reset_num_timesteps=False)
        use_env(model)
    return [(episode["r"], episode["l"]) for _, episode in recorder.episodes]


@pytest.mark.parametrize(
    "use_env",
    [lambda model: evaluate_policy(model, model.get_env(), 1), lambda model: model.env.reset()],
    ids=["evaluate_policy", "reset"],
)
@pytest.mark.parametrize(
    "env_fn",
    [
        make_penalized_env,
        lambda: VecNormalize(make_vec_env(make_base_env, wrapper_class=StepPenalty)),
    ],
)
def test_reset_between_learn_calls_starts_new_episode(env_fn, use_env):
    episodes = collect_episodes_with_interruptions(env_fn(), use_env)
    np.testing.assert_allclose(episodes, [(-2, 10)] * 3, atol=1e-5)


def test_episode_stepped_between_learn_calls_has_nan_totals():
    def step_env(model):
        model.env.step(np.zeros((1, 1)))

    episodes = collect_episodes_with_interruptions(make_penalized_env(), step_env)
    complete, partial = (-2, 10), (np.nan, np.nan)
    np.testing.assert_allclose(
        episodes, [complete, partial, complete, partial, complete], atol=1e-5
    )


def test_episodes_are_logged_at_distinct_steps(tmp_path):
    recorder = RecordingCallback()
    callbacks = [EpisodeReturnCallback(), EpisodeReturnCallback(recorder.on_episode_end)]
    create_ppo(tensorboard_log=tmp_path).learn(64, callbacks)
    steps, returns = zip(*read_scalars(tmp_path / "PPO_1")["episode/shaped_return"], strict=True)
    assert steps == (19, 20, 39, 40, 59, 60)
    assert returns == pytest.approx([totals["shaped_return"] for _, totals in recorder.episodes])


def test_partially_observed_episode_is_not_logged(tmp_path):
    model = create_ppo(tensorboard_log=tmp_path).learn(32)
    model.learn(32, EpisodeReturnCallback(), reset_num_timesteps=False)
    assert [step for step, _ in read_scalars(tmp_path / "PPO_1")["episode/shaped_return"]] == [
        59,
        60,
    ]


def test_sb3_logs_success_rate(tmp_path):
    env = AlternateStartNearGoal(make_env(max_episode_steps=10))
    model = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, tensorboard_log=tmp_path, device="cpu")
    assert list(model.learn(64).ep_success_buffer)[:4] == [True, False, True, False]
    assert 0.4 < read_scalars(tmp_path / "PPO_1")["rollout/success_rate"][0][1] < 0.6


def test_missing_output_raises_value_error():
    with pytest.raises(ValueError, match="tensorboard_log"):
        create_ppo().learn(32, EpisodeReturnCallback())


def test_every_update_is_reported_including_last():
    recorder = RecordingCallback()
    create_ppo(learning_rate=lambda progress: progress / 1000).learn(
        64, AfterUpdateCallback(recorder.on_update_end)
    )
    assert [(step, m["train/learning_rate"]) for step, m in recorder.updates] == [
        (32, 5e-4),
        (64, 0),
    ]


def test_early_stop_reports_no_update():
    recorder = RecordingCallback()
    early_stop = ConvertCallback(lambda locals_, _: locals_["self"].num_timesteps < 40)
    create_ppo().learn(64, [AfterUpdateCallback(recorder.on_update_end), early_stop])
    assert [step for step, _ in recorder.updates] == [32]


def test_clipping_stored_actions_changes_initial_ratio():
    def get_clip_fraction(callbacks):
        model = PPO("MlpPolicy", make_env(), batch_size=2048, n_epochs=1, seed=0, device="cpu")
        return model.learn(2048, callbacks).logger.name_to_value["train/clip_fraction"]

    # The ratio is exp((a² − 1) / 2), above 1.2 where |a| > 1.168: 24.3% of a standard normal.
    assert get_clip_fraction([ClipStoredActionsCallback()]) == pytest.approx(0.243, abs=0.05)
    assert get_clip_fraction([]) == 0
