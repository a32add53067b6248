"""The validation of setting names and values."""

import pytest

from mountaincar_ppo import InputError
from tests.config.helpers import VALID_SETTINGS, VALID_YAML, load_settings
from tests.helpers import create_config


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gama: 0.9", "'gama'; did you mean 'gamma'"),
        ("gamma: 1.5", "gamma: should be less than or equal to 1, got 1.5"),
        ("gamma: 0,99", "gamma: should be a valid number"),
        ("gamma: .nan", "gamma"),
        ("gamma:", "gamma"),
        ("n_steps: 1.5", "n_steps: should be a valid integer"),
        ("n_steps: true", "n_steps: should be a number"),
        ("n_steps: 1", "at least 2 .* got n_steps=1 and n_envs=1"),
        ("step_penalty: -0.1", "step_penalty: should be greater than or equal to 0"),
        ("timeout_bonus: 100", "timeout_bonus=100 requires timeout_is_terminal"),
        ("cg_damping: 0.1", "ppo has no setting 'cg_damping'; it applies to trpo"),
        ("net_arch: {pi: [8]}", "net_arch.*vf"),
        ("env_wrapper: Energy", "my_module.MyClass"),
        ("activation_fn: gelu", "'tanh' or 'relu'"),
        ("clip_range: lin_x", "clip_range: should be a positive number"),
        ("trpo: {clip_range: 0.1}", "trpo has no setting 'clip_range'"),
    ],
)
def test_invalid_setting_error_names_cause(line, message):
    with pytest.raises(InputError, match=message):
        load_settings(f"{VALID_YAML}    {line}")


@pytest.mark.parametrize(
    ("alias", "key"),
    [
        ("hidden_dim", "net_arch"),
        ("ortho_init", "init"),
        ("lr", "learning_rate"),
        ("lam", "gae_lambda"),
        ("clip_eps", "clip_range"),
        ("update_epochs", "n_epochs"),
        ("rollout_steps", "n_steps"),
        ("max_timesteps", "n_timesteps"),
        ("entropy_coef", "ent_coef"),
    ],
)
def test_alias_error_suggests_setting_name(alias, key):
    with pytest.raises(InputError, match=f"did you mean '{key}'"):
        create_config(**{alias: 1})


def test_max_episode_steps_in_env_kwargs_sets_time_limit():
    time_limit = {"max_episode_steps": 7}
    loaded = load_settings(f"{VALID_YAML}    env_kwargs: {time_limit}")
    assert loaded == VALID_SETTINGS.model_copy(update=time_limit)

    config = create_config(env_kwargs=time_limit | {"goal_velocity": 0.01})
    assert config.settings.env_kwargs == {"goal_velocity": 0.01}
    assert config.settings.max_episode_steps == config.preset_settings.max_episode_steps == 7


def test_duplicate_max_episode_steps_is_rejected():
    with pytest.raises(InputError, match="max_episode_steps is given twice"):
        create_config(env_kwargs={"max_episode_steps": 7}, max_episode_steps=8)


def test_ppo_lstm_rejects_minibatch_of_size_one():
    with pytest.raises(InputError, match=r"batch_size.*NaN"):
        create_config("ppo_lstm", n_envs=1, n_steps=9, batch_size=8)


def test_memory_limit_counts_actor_and_critic():
    # The critic has more units, but the actor has nearly all of the weights.
    with pytest.raises(InputError, match="limit"):
        create_config(net_arch={"pi": [20_000, 20_000], "vf": [50_000]}, n_steps=2)
