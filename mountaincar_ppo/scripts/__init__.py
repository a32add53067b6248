"""The location of the three entry points and hyperparams.yml.

They are in this package in a wheel, and in the repository root in a clone.
"""

from pathlib import Path

_PACKAGE = Path(__file__).parent
DIRECTORY = _PACKAGE if (_PACKAGE / "train.py").exists() else _PACKAGE.parents[1]
__path__ = [str(DIRECTORY)]  # Lets `mountaincar-train` find its module in an editable install.
