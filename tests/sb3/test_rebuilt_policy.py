"""Stored policies that SB3 runs."""

import numpy as np
import pytest

from mountaincar_ppo.sb3.rebuilt_policy import Sb3Policy
from tests.helpers import create_config, create_trainer


@pytest.mark.parametrize(
    ("algo", "settings", "expected_steps"),
    [
        ("a2c", {"n_steps": 5}, [5, 10]),
        ("sac", {"train_freq": 4}, [4, 8]),
        ("sac", {"train_freq": 4, "sde_sample_freq": 3}, [3, 6, 9]),
        ("sac", {"train_freq": [1, "episode"]}, []),
    ],
)
def test_gsde_noise_is_resampled_as_often_as_in_training(algo, settings, expected_steps):
    policy_kwargs = {"log_std_init": -4}  # No action is clipped.
    config = create_config(algo, use_sde=True, policy_kwargs=policy_kwargs, **settings)
    policy = Sb3Policy(create_trainer(config).get_parameters(), config, seed=0)
    actions = [policy.predict([[-0.5, 0.01]])[0].item() for _ in range(12)]
    assert list(np.flatnonzero(np.diff(actions)) + 1) == expected_steps
