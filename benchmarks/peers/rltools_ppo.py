"""RLtools: PPO in C++, on the same Gymnasium environment, with evaluation turned off.

It has no gradient clipping and no logging. It is compiled for each shape with g++ and the system's
OpenBLAS, and its training time leaves that out.
"""

import json
import sys
import time
from typing import Any

import gymnasium as gym
from rltools import PPO

settings = json.loads(sys.argv[2])
layers = settings["net_arch"]


def make() -> Any:
    env = gym.make(sys.argv[1], settings["max_episode_steps"], disable_env_checker=True)
    env.reset(seed=0)
    return env


network = {"HIDDEN_DIM": layers[0], "NUM_LAYERS": len(layers) + 1, "ACTIVATION_FUNCTION": "TANH"}
module = PPO(
    make,
    enable_evaluation=False,
    interface_name="_".join(
        map(str, [*layers, *map(settings.get, ("n_steps", "batch_size", "n_epochs"))])
    ),
    STEP_LIMIT=-(-settings["n_timesteps"] // settings["n_steps"]),
    N_ENVIRONMENTS=1,
    ON_POLICY_RUNNER_STEPS_PER_ENV=settings["n_steps"],
    BATCH_SIZE=settings["batch_size"],
    N_EPOCHS=settings["n_epochs"],
    EPISODE_STEP_LIMIT=settings["max_episode_steps"],
    INITIAL_ACTION_STD=1.0,
    OPTIMIZER_ALPHA=settings["learning_rate"],
    **{f"{role}_{key}": value for role in ("ACTOR", "CRITIC") for key, value in network.items()},
)
state, start = module.State(0), time.perf_counter()
while not state.step():
    pass
print(json.dumps({"train": time.perf_counter() - start}))
