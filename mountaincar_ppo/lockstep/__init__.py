"""Stage-by-stage comparison of SB3 PPO and the in-house PPO. See docs/inhouse.md for the method."""
