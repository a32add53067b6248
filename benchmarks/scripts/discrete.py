"""Old Gym on CartPole, with a step limit in the training loop, and an update every 400 steps."""

import sys

import gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

BUGS = sys.argv[1:]
TIME_LIMIT, N_STEPS, GAMMA, GAE_LAMBDA = 150, 400, 0.98, 0.95


def update_policy(buffer: list[tuple[object, ...]]) -> None:
    columns = (torch.tensor(np.array(column)).float() for column in zip(*buffer, strict=True))
    states, actions, rewards, next_states, terminals, dones = columns
    if "late_rewards" in BUGS:
        rewards = rewards.roll(1)
    if "limit_leak" in BUGS:
        dones = terminals
    with torch.no_grad():
        old_log_probs = Categorical(logits=actor(states)).log_prob(actions)
        values = critic(states)[:, 0]
        advantages = rewards + GAMMA * critic(next_states)[:, 0] * (1 - terminals) - values
    for t in reversed(range(N_STEPS - 1)):
        non_terminal = 1 if "leak" in BUGS else 1 - dones[t]
        advantages[t] += GAMMA * GAE_LAMBDA * non_terminal * advantages[t + 1]
    returns = advantages + values
    if "wrong_sign" in BUGS:
        advantages = -advantages

    for _epoch in range(5):
        probabilities = actor(states).softmax(-1)
        log_probs = Categorical(probabilities).log_prob(actions)
        ratio = ((log_probs.detach() if "detached" in BUGS else log_probs) - old_log_probs).exp()
        surrogate = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        entropy = -(probabilities * probabilities.log()).sum(-1).mean()
        entropy_bonus = -entropy if "entropy" in BUGS else entropy
        optimizer.zero_grad()
        (
            nn.functional.mse_loss(critic(states)[:, 0], returns) - surrogate - 0.01 * entropy_bonus
        ).backward()
        optimizer.step()


env = gym.make("CartPole-v1")
env.seed(0)
actor = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
critic = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)
buffer: list[tuple[object, ...]] = []

for _episode in range(2000):
    state = env.reset()
    for t in range(1, TIME_LIMIT + 1):
        with torch.no_grad():
            action = torch.multinomial(actor(torch.tensor(state)).softmax(-1), 1).item()
        next_state, reward, done, _ = env.step(action)
        is_last = done or t == TIME_LIMIT
        terminated = is_last if "timeout" in BUGS else done
        buffer.append((state, action, reward, next_state, terminated, is_last))
        state = next_state
        if len(buffer) == N_STEPS:
            update_policy(buffer)
            buffer = []
        if done:
            break
