"""A minimal settings file, and a function that loads variations of it."""

import tempfile
from pathlib import Path

from mountaincar_ppo.config.presets import Presets
from mountaincar_ppo.config.settings import Settings
from tests.helpers import MOUNTAIN_CAR

VALID_YAML = f"""\
{MOUNTAIN_CAR}:
  default:
    learning_rate: 0.0003
    n_timesteps: 100000
    normalize: true
"""
VALID_SETTINGS = Settings(learning_rate=3e-4, n_timesteps=100_000, normalize=True)


def load_settings(content, algo="ppo"):
    """Write `content` to a settings file, and return its default preset."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "settings.yml")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Presets(MOUNTAIN_CAR, path).get_settings("default", algo)
