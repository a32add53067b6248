"""Stable-Baselines3 with no logging or checkpoints.

In addition to the usual keys, the settings may hold `subprocesses` and `evaluation_episodes`.
"""

import json
import sys
import time
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecNormalize

SHARED = "n_steps batch_size n_epochs gamma gae_lambda ent_coef vf_coef max_grad_norm target_kl"


class StepPenalty(gym.Wrapper[Any, Any, Any, Any]):
    penalty = 0.0

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = float(reward) - self.penalty * (not terminated)
        return observation, reward, terminated, truncated, info


def make_envs(env_id: str, settings: dict[str, Any]) -> VecEnv:
    def make_env() -> StepPenalty:
        limit = settings["max_episode_steps"]
        env = StepPenalty(gym.make(env_id, max_episode_steps=limit, **settings["env_kwargs"]))
        env.penalty = settings["step_penalty"]
        return env

    env_fns: Any = [make_env] * settings["n_envs"]
    # Forking starts the processes several seconds sooner than SB3's default.
    envs = SubprocVecEnv(env_fns, "fork") if settings.get("subprocesses") else DummyVecEnv(env_fns)
    return VecNormalize(envs, gamma=settings["gamma"]) if settings["normalize"] else envs


def parse_schedule(value: float | str) -> float | LinearSchedule:
    return LinearSchedule(float(value[4:]), 0, 1) if isinstance(value, str) else value


def build(env_id: str, settings: dict[str, Any], seed: int = 0) -> PPO:
    model = PPO(
        "MlpPolicy",
        make_envs(env_id, settings),
        learning_rate=parse_schedule(settings["learning_rate"]),
        clip_range=parse_schedule(settings["clip_range"]),
        use_sde=settings["use_sde"],
        sde_sample_freq=settings["sde_sample_freq"],
        policy_kwargs={
            "net_arch": settings["net_arch"],
            "activation_fn": {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[
                settings["activation_fn"]
            ],
            "ortho_init": settings["init"] != "torch",
            "log_std_init": settings["log_std_init"],
            "optimizer_kwargs": {"eps": settings["adam_eps"]},
        },
        seed=seed,
        device="cpu",
        **{key: settings[key] for key in SHARED.split()},
    )
    policy = model.policy
    if settings["init"] == "article":
        for head in (policy.action_net, policy.value_net):
            policy.init_weights(head, gain=2**0.5)
    if settings["tanh_mean"]:
        policy.action_net = torch.nn.Sequential(policy.action_net, torch.nn.Tanh())
    return model


def main() -> None:
    torch.set_num_threads(1)
    settings = json.loads(sys.argv[2])
    model = build(sys.argv[1], settings)
    start = time.perf_counter()
    model.learn(settings["n_timesteps"])
    seconds = time.perf_counter() - start
    if episodes := settings.get("evaluation_episodes"):
        envs: Any = model.get_env()
        evaluate_policy(model, envs, episodes, warn=False)
    print(json.dumps({"train": seconds}))


if __name__ == "__main__":
    main()
