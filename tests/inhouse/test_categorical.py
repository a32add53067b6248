"""Compares the categorical policy with PyTorch's `Categorical` and autograd."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from examples.ppo_from_scratch import Agent
from mountaincar_ppo.config.settings import Settings
from mountaincar_ppo.envs.spaces import Spaces
from mountaincar_ppo.inhouse import update
from mountaincar_ppo.inhouse.actor_critic import create_actor_critic, get_named_parameters
from mountaincar_ppo.inhouse.losses import Batch
from tests.helpers import RecordingCallback, create_config, create_trainer
from tests.inhouse.test_update import compute_gradient

HYPERPARAMETERS = update.Hyperparameters(
    batch_size=1000,
    learning_rate=0.0,
    clip_range=0.2,
    clip_range_vf=np.inf,
    ent_coef=0.3,
    vf_coef=0.0,
    max_grad_norm=1.0,
    max_kl=np.inf,
    normalize_advantage=False,
    bounds_loss_coef=0.0,
)


@given(
    n_actions=st.integers(1, 12),
    net_arch=st.lists(st.integers(1, 20), min_size=1, max_size=3),
    n_samples=st.sampled_from([1, 2, 7, 40, 600]),
    first_logit_offset=st.sampled_from([0, 0, -200, 200]),  # exp(200) overflows in float32
)
def test_gradient_matches_autograd(n_actions, net_arch, n_samples, first_logit_offset):
    rng = np.random.default_rng(n_samples)
    settings = Settings(net_arch=net_arch)
    policy = create_actor_critic(Spaces(3, np.array(0), np.array(n_actions - 1)), settings, rng)
    policy.parameters[:] = rng.normal(0, 0.4, policy.parameters.shape)
    weights = get_named_parameters(policy, policy.parameters, settings)
    weights["action_net.bias"][0] += first_logit_offset
    actor = Agent(3, n_actions, net_arch).actor.double()
    for parameter, view in zip(actor.parameters(), weights.values(), strict=False):
        parameter.data.copy_(torch.tensor(view))
    observations = rng.normal(size=(n_samples, 3))
    actions = rng.integers(n_actions, size=n_samples)
    distribution = torch.distributions.Categorical(logits=actor(torch.tensor(observations)))
    log_probs = distribution.log_prob(torch.tensor(actions))
    old_log_probs = log_probs.detach().numpy() + rng.normal(0, 0.3, n_samples)
    columns = observations, actions[:, None], old_log_probs, *rng.normal(size=(3, n_samples))
    batch = Batch._make(column.astype(np.float32) for column in columns)
    metrics = np.zeros(len(update.METRIC_NAMES))

    compute_gradient(policy, batch, np.arange(n_samples), HYPERPARAMETERS, metrics)

    ratios = (log_probs - torch.tensor(batch.log_probs)).exp()
    advantages = torch.tensor(batch.advantages)
    policy_loss = -torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
    entropy_loss = -distribution.entropy().mean()
    (policy_loss + 0.3 * entropy_loss).backward()
    assert metrics[[0, 2]] == pytest.approx([policy_loss.item(), entropy_loss.item()], abs=1e-4)
    gradients = get_named_parameters(policy, policy.gradient, settings)
    for parameter, gradient in zip(actor.parameters(), gradients.values(), strict=False):
        tolerance = 1e-6 + 2e-4 * parameter.grad.abs().max().item()
        np.testing.assert_allclose(gradient, parameter.grad, atol=tolerance)


def test_action_frequencies_match_softmax():
    trainer = create_trainer(create_config(env="MountainCar-v0", n_envs=2, n_steps=2000))
    probs = np.array([0.1, 0.6, 0.3])
    parameters = trainer.get_parameters()
    parameters["action_net.weight"][:] = 0
    parameters["action_net.bias"][:] = np.log(probs) + 5

    actions = trainer.ppo.collect_rollouts(lambda *_: None).actions.astype(int).ravel()

    assert chisquare(np.bincount(actions), probs * len(actions)).pvalue > 1e-5


def test_discrete_policy_has_no_standard_deviation():
    trainer = create_trainer(create_config(env="CartPole-v1", n_timesteps=1))
    callback = RecordingCallback()
    trainer.learn(callback)
    ((_, metrics),) = callback.updates
    assert "train/std" not in metrics
    assert "log_std" not in trainer.get_parameters()
