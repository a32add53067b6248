"""Settings files in RL Zoo's format. The entries are synthetic."""

import numpy as np
import pytest
import torch
from sb3_contrib import TRPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from mountaincar_ppo import InputError
from mountaincar_ppo.config.presets import Presets
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.training.base_configs import load_preset_configs
from mountaincar_ppo.training.run_configs import apply_overrides
from tests.helpers import RecordingCallback, create_trainer

FILE_TEMPLATE = """
default:
  policy: MlpPolicy
  n_timesteps: !!float 5e3
Pong-v9:
  policy: CnnPolicy
  frame_stack: 4
Pendulum-v1:
  n_timesteps: !!float 128
  policy: '{policy}'
  {extra}
"""


@pytest.fixture
def write_settings_file(tmp_path):
    def write_file(*lines, policy="MlpPolicy"):
        path = tmp_path / "zoo.yml"
        path.write_text(FILE_TEMPLATE.format(policy=policy, extra="\n  ".join(lines)))
        return path

    return write_file


POLICY_KWARGS = {
    "activation_fn": torch.nn.ReLU,
    "ortho_init": False,
    "net_arch": {"pi": [8], "vf": [4, 4]},
}


@pytest.mark.parametrize(
    ("algo", "lines", "create_sb3_model"),
    [
        (
            "ppo",
            [
                "n_steps: 32",
                "batch_size: 16",
                "gamma: 0.9",
                "clip_range: lin_0.3",
                "clip_range_vf: -1",
                "normalize: \"{'norm_obs': False}\"",
                'policy_kwargs: "dict(ortho_init=False, activation_fn=nn.ReLU,',
                '                     net_arch=[dict(pi=[8], vf=[4, 4])])"',
            ],
            lambda env: PPO(
                "MlpPolicy",
                VecNormalize(env, norm_obs=False, gamma=0.9),
                n_steps=32,
                batch_size=16,
                gamma=0.9,
                clip_range=lambda progress_remaining: 0.3 * progress_remaining,
                policy_kwargs=POLICY_KWARGS,
                seed=3,
            ),
        ),
        (
            "trpo",
            ["n_steps: 256", "sub_sampling_factor: 1"],
            lambda env: TRPO("MlpPolicy", env, n_steps=256, seed=3),
        ),
        (
            "ppo_lstm",
            ["n_epochs: 1", "policy_kwargs: {lstm_hidden_size: 4, enable_critic_lstm: true}"],
            lambda env: RecurrentPPO(
                "MlpLstmPolicy", env, n_epochs=1, policy_kwargs={"lstm_hidden_size": 4}, seed=3
            ),
        ),
    ],
)
def test_entry_gives_same_weights_as_plain_sb3(write_settings_file, algo, lines, create_sb3_model):
    path = write_settings_file(
        *lines, policy="MlpLstmPolicy" if algo == "ppo_lstm" else "MlpPolicy"
    )
    (base_config,) = load_preset_configs("Pendulum-v1", ["default"], [algo], path).configs
    config = apply_overrides(base_config, {}, EnvChecker())
    trainer = create_trainer(config.model_copy(update={"seed": 3}))
    trainer.learn(RecordingCallback())
    reference = create_sb3_model(make_vec_env("Pendulum-v1")).learn(128)
    for name, expected in reference.policy.state_dict().items():
        np.testing.assert_array_equal(trainer.get_parameters()[name], expected)


@pytest.mark.parametrize(("options", "eps"), [("dict(eps=0.25)", 0.25), ("dict()", 1e-8)])
def test_optimizer_kwargs_set_adam_eps(write_settings_file, options, eps):
    path = write_settings_file(f"policy_kwargs: dict(optimizer_kwargs={options})")
    assert Presets("Pendulum-v1", path).get_settings("default", "ppo").adam_eps == eps


def test_unlisted_env_uses_default_entry_with_warning(write_settings_file):
    presets = Presets("Pendulum-v2", write_settings_file("frame_stack: 2"))
    settings = presets.get_settings("default", "inhouse")
    assert (settings.n_timesteps, settings.normalize) == (5000, False)
    assert "Pendulum-v2 (only for Pendulum-v1); using its default entry" in presets.warning


@pytest.mark.parametrize(
    ("line", "policy", "message"),
    [
        ("", "CnnPolicy", "images are not supported"),
        ("", "MlpLstmPolicy", "--algo ppo_lstm"),
        ("cg_max_steps: 3", "MlpPolicy", "it applies to trpo"),
        ("frame_stack: 2", "MlpPolicy", "frame_stack: 2 is not supported"),
        ("normalize: \"{'clip_obs': 5}\"", "MlpPolicy", "clip_obs"),
        ("policy_kwargs: dict(log_std_init=exit(1))", "MlpPolicy", "only literals"),
        ("policy_kwargs: dict(**vars())", "MlpPolicy", "only literals"),
    ],
)
def test_unsupported_entry_error_names_cause(write_settings_file, line, policy, message):
    with pytest.raises(InputError, match=f"Pendulum-v1.*{message}"):
        Presets("Pendulum-v1", write_settings_file(line, policy=policy)).get_settings(
            "default", "ppo"
        )


def test_custom_activation_reaches_sb3_and_is_rejected_for_inhouse(write_settings_file):
    presets = Presets(
        "Pendulum-v1", write_settings_file("policy_kwargs: dict(activation_fn=nn.GELU)")
    )
    assert presets.get_settings("default", "ppo").policy_kwargs == {"activation_fn": "GELU"}
    with pytest.raises(InputError, match="activation_fn"):
        presets.get_settings("default", "inhouse")
