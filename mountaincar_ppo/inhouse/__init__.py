"""The in-house PPO: NumPy, analytic gradients, and inner loops compiled by Numba.

Start reading at `ppo.py`. docs/inhouse.md explains the equations that the docstrings state.
"""
