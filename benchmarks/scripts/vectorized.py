"""Minibatches, vector environments, Gymnasium's normalizing wrappers, and a shared trunk."""

import sys
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Normal

BUGS = sys.argv[1:]
N_ENVS, N_STEPS, GAMMA, GAE_LAMBDA = 4, 256, 0.99, 0.95


def make_env() -> Any:
    env = gym.make("MountainCarContinuous-v0", max_episode_steps=300)
    env = env if "unclipped" in BUGS else gym.wrappers.ClipAction(env)
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env), GAMMA)


def evaluate_observations(observations: Any) -> tuple[Normal, torch.Tensor]:
    outputs = network(torch.as_tensor(observations))
    return Normal(outputs[..., :1], log_std.exp(), validate_args=False), outputs[..., 1]


torch.manual_seed(1)
rng = np.random.default_rng()
HAS_RESET_STEPS = "next_step" in BUGS or "autoreset" in BUGS  # `next_step` alone is correct.
envs = gym.vector.SyncVectorEnv(
    [make_env] * N_ENVS, autoreset_mode="NextStep" if HAS_RESET_STEPS else "SameStep"
)
last_dones = torch.zeros(N_ENVS)
network = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
log_std = nn.Parameter(torch.zeros(1))
optimizer = torch.optim.Adam([*network.parameters(), log_std], 3e-4, eps=1e-5)
observation: Any = envs.reset(seed=1)[0]

for _ in range(100):
    observations, actions = torch.zeros(N_STEPS, N_ENVS, 2), torch.zeros(N_STEPS, N_ENVS, 1)
    old_log_probs, rewards, terminals, dones, next_values, values, resets = torch.zeros(
        7, N_STEPS, N_ENVS
    )
    with torch.no_grad():
        for t in range(N_STEPS):
            observations[t] = torch.as_tensor(observation)
            policy, values[t] = evaluate_observations(observation)
            action = policy.sample()
            old_log_probs[t] = policy.log_prob(action).sum(-1)
            actions[t] = action.clamp(-1, 1) if "clipped_action" in BUGS else action
            observation, *step_result, info = envs.step(action.numpy())
            reward, terminated, truncated = map(torch.as_tensor, step_result)
            rewards[t], dones[t] = reward, terminated | truncated
            terminals[t] = dones[t] if "timeout" in BUGS else terminated
            next_observation = observation.copy()
            if not HAS_RESET_STEPS and "reset_bootstrap" not in BUGS:
                for index in np.flatnonzero(dones[t]):
                    next_observation[index] = info["final_obs"][index]
            resets[t], last_dones = last_dones, dones[t]
            next_values[t] = evaluate_observations(next_observation)[1]

    rewards = rewards.roll(("late_rewards" in BUGS) - ("early_rewards" in BUGS), dims=0)
    boundaries = terminals if "timeout_leak" in BUGS else dones * ("leak" not in BUGS)
    advantages = rewards + GAMMA * next_values * (1 - terminals) - values
    for t in reversed(range(N_STEPS - 1)):
        advantages[t] += GAMMA * GAE_LAMBDA * (1 - boundaries[t]) * advantages[t + 1]
    batch = [
        field.flatten(0, 1)
        for field in (observations, actions, old_log_probs, advantages, advantages + values)
    ]
    if "next_step" in BUGS:
        batch = [field[resets.flatten() == 0] for field in batch]

    for _ in range(4):
        for indices in np.array_split(rng.permutation(len(batch[0])), 8):
            inputs, action, log_prob, advantage, target = (field[indices] for field in batch)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            advantage = advantage if "wrong_sign" in BUGS else -advantage
            advantage = advantage[:, None] if "broadcast" in BUGS else advantage
            policy, value = evaluate_observations(inputs)
            ratio = torch.exp(policy.log_prob(action).sum(-1) - log_prob)
            loss = torch.max(advantage * ratio, advantage * ratio.clip(min=0.8, max=1.2)).mean()
            optimizer.zero_grad()
            (loss + 0.25 * nn.functional.mse_loss(value, target)).backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
            optimizer.step()
