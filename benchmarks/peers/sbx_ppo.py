"""SBX: Stable-Baselines3's PPO on JAX. Its training time includes compiling."""

import json
import sys
import time

from sbx import PPO

from benchmarks.peers.bare_sb3 import SHARED, make_envs

settings = json.loads(sys.argv[2])
model = PPO(
    "MlpPolicy",
    make_envs(sys.argv[1], settings),
    learning_rate=settings["learning_rate"],
    policy_kwargs={"net_arch": settings["net_arch"]},
    seed=0,
    clip_range=settings["clip_range"],
    **{key: settings[key] for key in SHARED.split()},
)
start = time.perf_counter()
model.learn(settings["n_timesteps"])
print(json.dumps({"train": time.perf_counter() - start}))
