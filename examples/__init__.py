"""Single-file examples: a wrapper, a callback, a custom policy and a PPO script."""
