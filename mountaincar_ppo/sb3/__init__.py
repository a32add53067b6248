"""Training, exporting and loading with Stable-Baselines3, whose training loops run unmodified."""
