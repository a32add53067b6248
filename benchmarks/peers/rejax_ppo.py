"""Rejax: PPO and the environment in one compiled JAX program, with evaluation turned off.

Its environment is gymnax's port, without the step penalty. Its training time leaves out compiling.
"""

import json
import sys
import time

import gymnax
import jax
from rejax import PPO

settings = json.loads(sys.argv[2])
env, env_params = gymnax.make(sys.argv[1])
algorithm = PPO.create(
    env=env,
    env_params=env_params.replace(max_steps_in_episode=settings["max_episode_steps"]),
    agent_kwargs={"activation": "tanh", "hidden_layer_sizes": settings["net_arch"]},
    total_timesteps=settings["n_timesteps"],
    eval_freq=settings["n_timesteps"],
    skip_initial_evaluation=True,
    num_envs=settings["n_envs"],
    num_steps=settings["n_steps"],
    num_epochs=settings["n_epochs"],
    num_minibatches=settings["n_envs"] * settings["n_steps"] // settings["batch_size"],
    clip_eps=settings["clip_range"],
    **{
        key: settings[key]
        for key in ("learning_rate", "gamma", "gae_lambda", "ent_coef", "vf_coef", "max_grad_norm")
    },
).replace(eval_callback=lambda *_: ())
key = jax.random.PRNGKey(0)
train = algorithm.train
if n_seeds := settings.get("n_seeds"):
    key, train = jax.random.split(key, n_seeds), jax.vmap(train)
compiled = jax.jit(train).lower(key).compile()
start = time.perf_counter()
jax.block_until_ready(compiled(key))
print(json.dumps({"train": time.perf_counter() - start}))
