"""Compares the analytic gradients and the update with PyTorch's autograd."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from examples import ppo_from_scratch
from mountaincar_ppo.config.settings import Settings
from mountaincar_ppo.envs.spaces import Spaces
from mountaincar_ppo.inhouse import update
from mountaincar_ppo.inhouse.actor_critic import create_actor_critic, get_named_parameters
from mountaincar_ppo.inhouse.losses import Batch
from mountaincar_ppo.numerics.jit import jit_cached
from tests.helpers import create_config, create_trainer

compute_gradient = jit_cached(update.compute_gradient)


class Oracle(ppo_from_scratch.Agent):
    """The PyTorch example's agent, extended with `use_sde` and `tanh_mean=False`."""

    def __init__(self, observation_dim, action_dim, settings):
        super().__init__(observation_dim, action_dim, settings.net_arch)
        self.settings = settings
        if settings.use_sde:
            self.log_std = torch.nn.Parameter(torch.zeros(settings.net_arch[-1], action_dim))

    def get_distribution(self, observations):
        if self.settings.tanh_mean and not self.settings.use_sde:
            return super().get_distribution(observations)
        latent = self.actor[:-1](observations)
        mean, std = self.actor[-1](latent), self.log_std.exp()
        if self.settings.use_sde:
            std = (latent.detach() ** 2 @ std**2 + 1e-6).sqrt()
        return torch.distributions.Normal(mean.tanh() if self.settings.tanh_mean else mean, std)

    def iter_parameter_pairs(self, policy, vector):
        """Yield each PyTorch parameter with the corresponding view of the in-house `vector`."""
        views = get_named_parameters(policy, vector, self.settings)
        return zip(self.parameters(), views.values(), strict=True)


def create_oracle(policy, settings, observation_dim, action_dim):
    """Create a float64 oracle with the weights of `policy`."""
    oracle = Oracle(observation_dim, action_dim, settings).double()
    for parameter, view in oracle.iter_parameter_pairs(policy, policy.parameters):
        parameter.data.copy_(torch.tensor(view))
    return oracle


def to_tensors(batch):
    return [torch.tensor(column).double() for column in batch[:5]]


@given(
    observation_dim=st.integers(1, 6),
    action_dim=st.integers(1, 4),
    net_arch=st.lists(st.integers(1, 20), min_size=1, max_size=3),
    n_samples=st.sampled_from([1, 2, 7, 40, 600]),
    tanh_mean=st.booleans(),
    use_sde=st.booleans(),
)
def test_gradient_matches_autograd(observation_dim, action_dim, n_samples, **overrides):
    rng = np.random.default_rng(n_samples)
    spaces = Spaces(observation_dim, -np.ones(action_dim), np.ones(action_dim))
    settings = Settings(**overrides)
    policy = create_actor_critic(spaces, settings, rng)
    policy.parameters[:] = rng.normal(0, 0.4, policy.parameters.shape)
    oracle = create_oracle(policy, settings, observation_dim, action_dim)
    observations = rng.normal(size=(n_samples, observation_dim)).astype(np.float32)
    distribution = oracle.get_distribution(torch.tensor(observations).double())
    noise = torch.tensor(rng.normal(size=(n_samples, action_dim)))
    actions = (distribution.mean + distribution.stddev * noise).detach()
    log_probs = distribution.log_prob(actions).sum(1).detach().numpy()
    old_log_probs = log_probs + rng.normal(0, 0.3, n_samples)
    columns = observations, actions.numpy(), old_log_probs, *rng.normal(size=(3, n_samples))
    batch = Batch._make(column.astype(np.float32) for column in columns)
    hyperparameters = update.Hyperparameters(
        batch_size=n_samples,
        learning_rate=0.0,
        clip_range=0.2,
        clip_range_vf=np.inf,
        ent_coef=0.03,
        vf_coef=0.7,
        max_grad_norm=1.0,
        max_kl=np.inf,
        normalize_advantage=True,
        bounds_loss_coef=0.4,
    )
    metrics = np.zeros(len(update.METRIC_NAMES))

    compute_gradient(policy, batch, np.arange(n_samples), hyperparameters, metrics)

    with patch.multiple(ppo_from_scratch, ENT_COEF=0.03, VF_COEF=0.7):
        expected_loss = ppo_from_scratch.compute_loss(oracle, to_tensors(batch))
    bounds_loss = (distribution.mean.abs() - 1).relu().square().sum(1).mean()
    (expected_loss + 0.4 * bounds_loss).backward()
    assert metrics[:3] @ [1, 0.7, 0.03] == pytest.approx(expected_loss.item(), rel=1e-4, abs=1e-5)
    for parameter, gradient in oracle.iter_parameter_pairs(policy, policy.gradient):
        tolerance = 1e-6 + 2e-4 * parameter.grad.abs().max().item()
        np.testing.assert_allclose(gradient, parameter.grad, atol=tolerance)


def test_train_matches_pytorch_example():
    ppo = create_trainer(create_config(preset="article", n_steps=400)).ppo
    oracle = create_oracle(ppo.policy, ppo.settings, observation_dim=2, action_dim=1)
    batch = ppo.compute_returns_and_advantage(ppo.collect_rollouts(lambda *_: None))
    initial_parameters = ppo.policy.parameters.copy()

    ppo.train(batch)

    optimizer = torch.optim.Adam(oracle.parameters(), ppo_from_scratch.LEARNING_RATE)
    ppo_from_scratch.update_agent(oracle, optimizer, to_tensors(batch))
    assert np.abs(ppo.policy.parameters - initial_parameters).max() > 2e-3
    for expected, actual in oracle.iter_parameter_pairs(ppo.policy, ppo.policy.parameters):
        np.testing.assert_allclose(actual, expected.detach(), atol=2e-5)
