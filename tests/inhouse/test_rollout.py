import numpy as np
import pytest

from mountaincar_ppo.envs.training_envs import record_episodes, replay_episodes
from tests.helpers import MOUNTAIN_CAR, create_config, create_trainer


@pytest.mark.parametrize("env", [MOUNTAIN_CAR, "CartPole-v1"])
@pytest.mark.parametrize("n_steps", [4, 10, 23])
def test_recorded_actions_restore_unfinished_episodes(env, n_steps):
    config = create_config(env=env, n_envs=3, n_steps=n_steps, max_episode_steps=10)
    original, restored = create_trainer(config), create_trainer(config)
    for _ in range(3):
        original.ppo.collect_rollouts(lambda *_: None)
    observations = replay_episodes(restored.envs, record_episodes(original.envs))
    np.testing.assert_array_equal(observations, original.get_observations())


def test_actions_kept_by_environment_are_not_overwritten():
    trainer = create_trainer(create_config(n_steps=2))
    env = trainer.envs[0].env
    step, actions, copies = env.step, [], []

    def record_step(action):
        actions.append(action)
        copies.append(action.copy())
        return step(action)

    env.step = record_step
    for _ in range(3):
        trainer.ppo.collect_rollouts(lambda *_: None)
    assert len(actions) == 6
    np.testing.assert_array_equal(actions, copies)
