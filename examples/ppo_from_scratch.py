"""The article's PPO in one page of PyTorch, corrected and normalized. It is self-contained.

python examples/ppo_from_scratch.py                       train, in about 20 seconds
python compare.py script examples/ppo_from_scratch.py     check it, and compare it with SB3
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal

N_ROLLOUTS, N_STEPS, N_EPOCHS = 49, 2048, 10
GAMMA, GAE_LAMBDA, CLIP_RANGE = 0.99, 0.95, 0.2
VF_COEF, ENT_COEF, MAX_GRAD_NORM, LEARNING_RATE = 0.5, 0.01, 0.5, 3e-4
TIME_LIMIT, STEP_PENALTY = 300, 0.1


class StepPenalty(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        penalty = 0.0 if terminated else STEP_PENALTY
        return observation, float(reward) - penalty, terminated, truncated, info


def create_mlp(sizes: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for n_in, n_out in pairwise(sizes):
        linear = nn.Linear(n_in, n_out)
        nn.init.orthogonal_(linear.weight, gain=2**0.5)
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.Tanh()]
    return nn.Sequential(*layers[:-1])


class Agent(nn.Module):
    def __init__(self, n_inputs: int, n_actions: int, net_arch: Sequence[int] = (128, 128)) -> None:
        super().__init__()
        self.actor = create_mlp([n_inputs, *net_arch, n_actions])
        self.critic = create_mlp([n_inputs, *net_arch, 1])
        self.log_std = nn.Parameter(torch.zeros(n_actions))

    def get_distribution(self, observations: Tensor) -> Normal:
        return Normal(self.actor(observations).tanh(), self.log_std.exp())

    def predict_values(self, observations: Tensor) -> Tensor:
        values: Tensor = self.critic(observations)
        return values.squeeze(-1)  # (B, 1) − (B,) would broadcast to (B, B)


@torch.no_grad()
def collect_rollout(
    env: gym.Env[Any, Any], agent: Agent, observation: Any
) -> tuple[list[Tensor], Any]:
    """Collect `N_STEPS` transitions. Return one tensor per field, and the last observation."""
    transitions = []
    for _ in range(N_STEPS):
        # Store the sampled action, and clip only the one passed to the environment.
        action = agent.get_distribution(torch.tensor(observation)).sample().numpy()
        next_observation, reward, terminated, truncated, _ = env.step(action.clip(-1, 1))
        done = terminated or truncated
        transitions.append((observation, action, reward, next_observation, terminated, done))
        observation = env.reset()[0] if done else next_observation
    columns = zip(*transitions, strict=True)
    return [torch.tensor(np.array(column)).float() for column in columns], observation


@torch.no_grad()
def compute_advantages(agent: Agent, rollout: list[Tensor]) -> list[Tensor]:
    """Return a training batch, using GAE:  δₜ = rₜ + γ V(sₜ₊₁) − V(sₜ);   Aₜ = δₜ + γλ Aₜ₊₁."""
    observations, actions, rewards, next_observations, terminated, dones = rollout
    values = agent.predict_values(observations)
    next_values = agent.predict_values(next_observations)
    # Bootstrap unless the episode terminated: a truncated episode could have continued.
    advantages = rewards + GAMMA * next_values * (1 - terminated) - values
    for t in reversed(range(len(rewards) - 1)):
        # After termination or truncation, the next step belongs to another episode.
        advantages[t] += GAMMA * GAE_LAMBDA * advantages[t + 1] * (1 - dones[t])
    log_probs = agent.get_distribution(observations).log_prob(actions).sum(-1)
    return [observations, actions, log_probs, advantages, advantages + values]


def compute_loss(agent: Agent, batch: list[Tensor]) -> Tensor:
    """Return the clipped surrogate loss plus the value and entropy terms."""
    observations, actions, old_log_probs, advantages, returns = batch
    if len(advantages) > 1:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    policy = agent.get_distribution(observations)
    ratio = (policy.log_prob(actions).sum(-1) - old_log_probs).exp()  # 1 in the first epoch
    clipped = ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
    policy_loss = -torch.min(ratio * advantages, clipped * advantages).mean()
    value_loss = (agent.predict_values(observations) - returns).square().mean()
    entropy = policy.entropy().sum(-1).mean()
    loss: Tensor = policy_loss + VF_COEF * value_loss - ENT_COEF * entropy
    return loss


def update_agent(agent: Agent, optimizer: torch.optim.Optimizer, batch: list[Tensor]) -> None:
    for _ in range(N_EPOCHS):
        optimizer.zero_grad()
        compute_loss(agent, batch).backward()
        nn.utils.clip_grad_norm_(agent.parameters(), MAX_GRAD_NORM)
        optimizer.step()


def main() -> None:
    task = StepPenalty(gym.make("MountainCarContinuous-v0", max_episode_steps=TIME_LIMIT))
    monitor = gym.wrappers.RecordEpisodeStatistics(task, buffer_length=10)
    # The article omits both. Velocity spans only ±0.07, too little for an untrained network.
    env = gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(monitor), GAMMA)
    agent = Agent(n_inputs=2, n_actions=1)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE)
    observation, _ = env.reset()
    for iteration in range(1, N_ROLLOUTS + 1):
        rollout, observation = collect_rollout(env, agent, observation)
        update_agent(agent, optimizer, compute_advantages(agent, rollout))
        mean_return = np.mean(monitor.return_queue)
        print(f"{iteration * N_STEPS:7,} steps: mean return of 10 episodes {mean_return:6.1f}")


if __name__ == "__main__":
    main()
