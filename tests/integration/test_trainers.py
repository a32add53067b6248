"""The SB3 PPO and the in-house PPO against analytic values."""

import numpy as np
import pytest
import torch

from benchmarks.peers import bare_sb3
from mountaincar_ppo.inhouse.actor_critic import sample_orthogonal_matrix
from mountaincar_ppo.inhouse.gae import compute_gae
from mountaincar_ppo.policies.numpy_policy import NumpyPolicy
from tests.helpers import (
    MOUNTAIN_CAR,
    SEED,
    SMALL_SETTINGS,
    RecordingCallback,
    create_config,
    create_trainer,
    get_probe_env_id,
)

parametrize_algorithms = pytest.mark.parametrize("algo", ["ppo", "inhouse"])


def test_gae_matches_analytic_values():
    # γ = λ = ½. Step 1 is truncated in a state of value 8, step 2 terminates, step 3 is the last.
    # δ = 1 + ½·2 − 1,  2 + ½·8 − 2,  3 + 0 − 4,  4 + ½·6 − 5  =  1, 4, −1, 2;   A₀ = 1 + ¼·4.
    rewards = np.float32([[1], [2], [3], [4]])
    values = np.float32([[1], [2], [4], [5], [6]])
    final_values = np.float32([[0], [8], [0], [0]])
    dones = np.array([[False], [True], [True], [False]])
    advantages = compute_gae(rewards, values, dones, final_values, 0.5, 0.5)
    assert advantages.ravel().tolist() == [2, 4, -1, 2]


def compute_first_advantages(algo, env_name, **overrides):
    """Return the advantages of 3 steps, with γ = λ = ½ and V = 10 after a reset, else 20."""
    settings = {"n_steps": 3, "gamma": 0.5, "gae_lambda": 0.5, "net_arch": [1], "normalize": False}
    config = create_config(
        algo, env=get_probe_env_id(env_name), n_timesteps=3, batch_size=3, **settings, **overrides
    )
    trainer = create_trainer(config)
    weights = trainer.get_parameters()  # These are views of the trainer's weights.
    weights["mlp_extractor.value_net.0.weight"][:] = 100  # tanh(100 × (observation − 1.5)) = ∓1
    weights["mlp_extractor.value_net.0.bias"][:] = -150
    weights["value_net.weight"][:] = 5
    weights["value_net.bias"][:] = 15
    if algo == "inhouse":
        rollout = trainer.ppo.collect_rollouts(lambda *_: None)
        return trainer.ppo.compute_returns_and_advantage(rollout).advantages
    trainer.learn(RecordingCallback())
    return trainer.algorithm.rollout_buffer.advantages.ravel()


@parametrize_algorithms
def test_truncation_bootstraps_from_final_observation(algo):
    # δ = 1 + 10 − 10,  1 + ½·20 − 20,  1 + 10 − 10. The reset observation would give δ₁ = −14.
    advantages = compute_first_advantages(algo, "Endless", max_episode_steps=2)
    assert advantages == pytest.approx([-1.25, -9, 1], abs=1e-4)


@parametrize_algorithms
def test_timeout_is_terminal_disables_bootstrap(algo):
    advantages = compute_first_advantages(
        algo, "Endless", max_episode_steps=2, timeout_is_terminal=True
    )
    assert advantages == pytest.approx([-3.75, -19, 1], abs=1e-4)


@parametrize_algorithms
def test_termination_at_time_limit_does_not_bootstrap(algo):
    advantages = compute_first_advantages(algo, "OneStep", max_episode_steps=1)
    assert advantages == pytest.approx([-9] * 3, abs=1e-4)


def train_probe_policy(algo, env_name, **overrides):
    settings = {"n_steps": 128, "net_arch": [16], "learning_rate": "lin_1e-2", "normalize": False}
    config = create_config(algo, env=get_probe_env_id(env_name), **settings, **overrides)
    trainer = create_trainer(config)
    trainer.learn(RecordingCallback())
    return NumpyPolicy(trainer.get_parameters(), config.settings)


@parametrize_algorithms
@pytest.mark.parametrize(("env_name", "expected"), [("OneStep", 1), ("Endless", 1 / (1 - 0.5))])
def test_critic_learns_discounted_return(algo, env_name, expected):
    policy = train_probe_policy(algo, env_name, n_timesteps=1536, gamma=0.5, max_episode_steps=3)
    assert policy.predict_values([[1.0]]) == pytest.approx([expected], abs=0.03)


@parametrize_algorithms
def test_actor_learns_optimal_action(algo):
    policy = train_probe_policy(algo, "Match", n_timesteps=3072, log_std_init=-1)
    observations = np.array([[0.8, -0.6], [-0.4, 0.2]])
    actions, _ = policy.predict(observations, deterministic=True)
    np.testing.assert_allclose(actions, observations / 2, atol=0.08)


@parametrize_algorithms
@pytest.mark.parametrize(
    ("init", "action_gain", "value_gain"), [("article", 2**0.5, 2**0.5), ("sb3", 0.01, 1)]
)
def test_orthogonal_init_has_expected_gains(algo, init, action_gain, value_gain):
    model = create_trainer(create_config(algo, init=init)).get_parameters()
    gains = {"action_net.weight": action_gain, "value_net.weight": value_gain}
    weights = {name: array for name, array in model.items() if name.endswith("weight")}
    shapes = sorted(weight.shape for weight in weights.values())
    assert shapes == [(1, 128)] * 2 + [(128, 2)] * 2 + [(128, 128)] * 2
    for name, weight in weights.items():
        np.testing.assert_allclose(np.linalg.svdvals(weight), gains.get(name, 2**0.5), rtol=1e-4)
        assert not model[name.replace("weight", "bias")].any()
    assert model["log_std"].tolist() == [0]


@parametrize_algorithms
def test_torch_init_is_bounded_by_inverse_sqrt_fan_in(algo):
    model = create_trainer(create_config(algo, init="torch")).get_parameters()
    bound = 128**-0.5
    max_weight = np.abs(model["mlp_extractor.policy_net.2.weight"]).max()
    max_bias = np.abs(model["mlp_extractor.policy_net.2.bias"]).max()
    assert max_weight == pytest.approx(bound, rel=0.01)
    assert 0.8 * bound < max_bias <= bound


def test_orthogonal_matrix_has_no_sign_bias():
    rng = np.random.default_rng(SEED)
    entries = [sample_orthogonal_matrix(3, 3, rng=rng)[0, 0] for _ in range(400)]
    assert abs(np.mean(entries)) < 0.15  # QR without the sign correction gives −0.5.


def test_sb3_model_receives_article_hyperparameters():
    model = create_trainer(create_config("ppo", "article")).algorithm
    assert (model.n_steps, model.batch_size, model.n_epochs) == (2048, 2048, 10)
    assert (model.gamma, model.gae_lambda, model.clip_range(1)) == (0.99, 0.95, 0.2)
    assert (model.ent_coef, model.vf_coef, model.max_grad_norm) == (0.01, 0.5, 0.5)
    optimizer_defaults = model.policy.optimizer.defaults
    assert (optimizer_defaults["lr"], optimizer_defaults["eps"]) == (3e-4, 1e-8)
    assert model.get_vec_normalize_env() is None
    model.policy.action_net.bias.data += 50  # With `tanh_mean`, the mean saturates at 1.
    assert model.policy.get_distribution(torch.zeros(1, 2)).mode().item() == 1


@parametrize_algorithms
def test_linear_schedule_stops_at_zero_when_last_rollout_exceeds_n_timesteps(algo):
    config = create_config(algo, n_timesteps=160, learning_rate="lin_1e-3", **SMALL_SETTINGS)
    callback = RecordingCallback()
    create_trainer(config).learn(callback)
    rates = {step: metrics["train/learning_rate"] for step, metrics in callback.updates}
    assert list(rates) == [64, 128, 192]
    assert list(rates.values()) == pytest.approx([6e-4, 2e-4, 0])


@pytest.mark.parametrize("preset", ["default", "tuned", "quick"])
def test_sb3_trainer_weights_equal_plain_sb3_script(preset):
    config = create_config(
        "ppo", preset, n_timesteps=256, n_envs=1, bounds_loss_coef=0, **SMALL_SETTINGS
    )
    trainer = create_trainer(config)
    trainer.learn(RecordingCallback())
    reference = bare_sb3.build(MOUNTAIN_CAR, config.settings.to_dict("ppo"), SEED).learn(256)
    for actual, expected in zip(
        trainer.algorithm.policy.parameters(), reference.policy.parameters(), strict=True
    ):
        assert torch.equal(actual, expected)


def test_inhouse_rng_does_not_overlap_env_rng():
    trainer = create_trainer(create_config())
    trainer_samples = trainer.ppo.rng.bit_generator.random_raw(99)
    env_samples = trainer.envs[0].np_random.bit_generator.random_raw(10**5)
    assert set(trainer_samples).isdisjoint(env_samples)
