"""The article's style and settings: a manual time limit, step penalty and normalizer."""

import sys
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Normal

BUGS = sys.argv[1:]
N_STEPS, GAMMA, GAE_LAMBDA = 2048, 0.99, 0.95


class Normalizer:
    def __init__(self) -> None:
        self.count, self.mean, self.var = 1e-4, np.zeros(2), np.ones(2)

    def __call__(self, observation: Any) -> torch.Tensor:
        self.count += 1
        delta = observation - self.mean
        self.mean += delta / self.count
        self.var += (delta * (observation - self.mean) - self.var) / self.count
        return torch.tensor(
            (observation - self.mean) / np.sqrt(self.var + 1e-8), dtype=torch.float32
        )


def create_network() -> nn.Sequential:
    layers = [nn.Linear(2, 128), nn.Linear(128, 128), nn.Linear(128, 1)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, 2**0.5)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


env, normalize = gym.make("MountainCarContinuous-v0"), Normalizer()
actor, critic, log_std = create_network(), create_network(), nn.Parameter(torch.zeros(1))
parameters = [*actor.parameters(), *critic.parameters(), log_std]
optimizer = torch.optim.Adam(parameters, 3e-4)
state, episode_length = normalize(env.reset()[0]), 0

for _update in range(49):
    states, actions = torch.zeros(N_STEPS + 1, 2), torch.zeros(N_STEPS, 1)
    samples, rewards, dones = torch.zeros(N_STEPS, 1), np.zeros(N_STEPS), np.zeros(N_STEPS)
    with torch.no_grad():
        for t in range(N_STEPS):
            states[t], samples[t] = state, actor(state).tanh() + log_std.exp() * torch.randn(1)
            if "clipped_sample" in BUGS:
                samples[t] = samples[t].clamp(-1, 1)
            env_action = samples[t] if "unclipped" in BUGS else samples[t].clamp(-1, 1)
            actions[t] = env_action if "clipped_action" in BUGS else samples[t]
            observation, reward, terminated, truncated, _ = env.step(env_action.numpy())
            state, episode_length = normalize(observation), episode_length + 1
            is_truncated = truncated or episode_length == 300
            if "timeout" in BUGS:
                terminated = terminated or is_truncated
            rewards[t] = float(reward) - (0.0 if terminated else 0.1)
            if is_truncated and not terminated:
                rewards[t] += GAMMA * critic(state).item()
            if terminated or is_truncated:
                dones[t], state, episode_length = 1, normalize(env.reset()[0]), 0
        states[N_STEPS] = state
        values = critic(states)[:, 0].numpy()
        old_log_probs = Normal(actor(states[:-1]).tanh(), log_std.exp()).log_prob(samples)

    rewards = np.roll(rewards, 1) if "late_rewards" in BUGS else rewards
    gae, last_gae = np.zeros(N_STEPS, np.float32), 0.0
    for t in reversed(range(N_STEPS)):
        non_terminal = 1 - dones[t]
        next_value = values[t + 1] * (1 if "value_leak" in BUGS else non_terminal)
        next_gae = last_gae * (1 if "leak" in BUGS else non_terminal)
        gae[t] = last_gae = (
            rewards[t] + GAMMA * next_value - values[t] + GAMMA * GAE_LAMBDA * next_gae
        )
    returns = torch.tensor(gae + values[:-1])
    advantages = torch.tensor((gae - gae.mean()) / (gae.std() + 1e-8))

    for _epoch in range(10):
        policy = Normal(actor(states[:-1]).tanh(), log_std.exp())
        ratio = (
            policy.log_prob(actions).sum(1)
            - (old_log_probs if "broadcast" in BUGS else old_log_probs[:, 0])
        ).exp()
        surrogate = torch.min(ratio * advantages, torch.clamp(ratio, 0.8, 1.2) * advantages).mean()
        loss = surrogate if "wrong_sign" in BUGS else -surrogate
        loss += 0.5 * (critic(states[:-1])[:, 0] - returns).square().mean()
        optimizer.zero_grad()
        ent_coef = -0.01 if "entropy" in BUGS else 0.01
        (loss - ent_coef * policy.entropy().mean()).backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
