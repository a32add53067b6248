"""An update every few episodes, Monte Carlo returns, a copied old policy, and evaluations."""

import copy
import sys

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Normal

BUGS = sys.argv[1:]
GAMMA = 0.99


class Actor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1), nn.Tanh())
        self.log_std = nn.Parameter(torch.full((1,), -0.5))

    def forward(self, state: torch.Tensor) -> Normal:
        return Normal(self.mean(state), self.log_std.exp(), validate_args=False)


@torch.no_grad()
def collect_episode() -> tuple[list[torch.Tensor], list[torch.Tensor], list[float], float]:
    """Return one episode's states, actions and rewards, and its bootstrap value."""
    states, actions, rewards = [], [], []
    state, terminated, truncated = torch.tensor(env.reset()[0]), False, False
    while not (terminated or truncated):
        action = actor(state).sample()
        env_action = action if "unclipped" in BUGS else action.clamp(-1, 1)
        observation, reward, terminated, truncated, _ = env.step(env_action.numpy())
        states.append(state)
        actions.append(action)
        rewards.append(float(reward) + 10 * abs(observation[1]))  # velocity-based reward shaping
        state = torch.tensor(observation)
    bootstrap_value = 0.0 if terminated or "timeout" in BUGS else critic(state).item()
    return states, actions, rewards, bootstrap_value


env = gym.make("MountainCarContinuous-v0", max_episode_steps=200)
actor, critic = Actor(), nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1))
old_actor = copy.deepcopy(actor)
optimizers = torch.optim.Adam(actor.parameters(), 1e-3), torch.optim.Adam(critic.parameters(), 3e-3)

for update in range(1, 251):
    episodes = [collect_episode() for _ in range(4)]
    states = torch.stack([state for episode in episodes for state in episode[0]])
    actions = torch.stack([action for episode in episodes for action in episode[1]])
    rewards = [reward for episode in episodes for reward in episode[2]]
    rewards = np.roll(rewards, 1).tolist() if "late_rewards" in BUGS else rewards
    reversed_returns, discounted_return = [], 0.0
    for episode_states, *_, bootstrap_value in reversed(episodes):
        discounted_return = bootstrap_value + (discounted_return if "leak" in BUGS else 0.0)
        for _step in episode_states:
            discounted_return = rewards.pop() + GAMMA * discounted_return
            reversed_returns.append(discounted_return)
    returns = torch.tensor(reversed_returns[::-1], dtype=torch.float32)[:, None]
    with torch.no_grad():
        old_log_probs = old_actor(states).log_prob(actions)
        advantages = (returns - critic(states)) * (-1 if "wrong_sign" in BUGS else 1)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    actions = actions.clamp(-1, 1) if "clipped_action" in BUGS else actions

    for _epoch in range(8):
        ratio = actor(states).log_prob(actions).exp() / old_log_probs.exp()
        surrogate = torch.min(ratio * advantages, torch.clip(ratio, 1 - 0.2, 1 + 0.2) * advantages)
        losses = -surrogate.mean(), nn.functional.mse_loss(critic(states), returns)
        for optimizer, loss in zip(optimizers, losses, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    if "stale_policy" not in BUGS:
        old_actor.load_state_dict(actor.state_dict())
    if update % 10 == 0:
        print(f"evaluation after {update} updates: {sum(collect_episode()[2]):.1f}")
