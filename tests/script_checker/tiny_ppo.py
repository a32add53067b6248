"""A linear policy gradient in NumPy, quick to check. Its arguments select bugs and variants."""

import sys
import time

import gymnasium as gym
import numpy as np

FLAGS, N_STEPS = set(sys.argv[1:]), 300
rng = np.random.default_rng()
actor, critic = np.zeros(3), np.zeros(3) if "zero_critic" in FLAGS else rng.normal(0, 0.3, 3)
mean = np.zeros(2)


def make_env():
    return gym.make("Pendulum-v1" if "pendulum" in FLAGS else "MountainCarContinuous-v0", 50)


def compute_features(observation, shift=np.zeros(2)):  # noqa: B008
    center = shift if "unnamed_normalizer" in FLAGS else mean
    if FLAGS & {"normalizer", "unnamed_normalizer"}:
        center += 0.001 * (observation[:2] - center)
    return np.array([*(observation[:2] - center), 1.0])


env = make_env()
state = compute_features(env.reset()[0])
for _ in range(1 if "short" in FLAGS else 40):
    transitions = []
    for t in range(N_STEPS):
        if t % 12 == 0 or "correlated_noise" not in FLAGS:
            noise = rng.normal()
        action = np.array([actor @ state + noise])
        if "unseeded" in FLAGS:
            action += time.time_ns() % 1009 * 1e-6
        action = 3 * action if "unclipped" in FLAGS else action.clip(-1, 1)
        observation, reward, terminated, truncated, _ = env.step(action)
        next_state, done = compute_features(observation), terminated or truncated
        terminated = done if "timeout" in FLAGS else terminated
        reward = (
            100.0
            if terminated and "custom_goal_reward" in FLAGS
            else reward - 0.1 * (not terminated)
        )
        transitions.append((state, noise, reward, next_state, terminated, done))
        state = compute_features(env.reset()[0]) if done else next_state

    states, noises, rewards, next_states, terminals, dones = map(
        np.array, zip(*transitions, strict=True)
    )
    if "skips_short_episodes" in FLAGS and dones.sum() > N_STEPS / 10:
        continue
    rewards = np.roll(rewards, ("late_rewards" in FLAGS) - ("early_rewards" in FLAGS))
    advantages = rewards + 0.99 * next_states @ critic * ~terminals - states @ critic
    boundaries = terminals if "timeout_leak" in FLAGS else dones & ("leak" not in FLAGS)
    for t in reversed(range(N_STEPS - 1)):
        advantages[t] += (
            (0 if "one_step" in FLAGS else 0.9) * advantages[t + 1] * (not boundaries[t])
        )
    critic += 0.05 * advantages @ states / N_STEPS
    advantages = (advantages - advantages.mean()) / advantages.std()
    actor += (-0.3 if "wrong_sign" in FLAGS else 0.3) * (advantages * noises) @ states / N_STEPS
