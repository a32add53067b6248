"""Aliases of Gymnasium's generic types."""

from typing import Any, SupportsFloat

import gymnasium as gym

type Env = gym.Env[Any, Any]
Wrapper = gym.Wrapper[Any, Any, Any, Any]  # A `type` alias cannot be a base class.
type ResetResult = tuple[Any, dict[str, Any]]
type StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]
