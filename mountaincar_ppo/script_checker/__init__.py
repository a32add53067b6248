"""Check a user's PPO script by running it on probe environments whose correct result is known.

`api` is the entry point. `runner` starts each run in a subprocess, where `instrumentation` replaces
the script's environment with one of `probe_envs` and records a `trace`. `profiling` finds how the
script runs and trains, and `checks` turns traces into `results`.
"""
