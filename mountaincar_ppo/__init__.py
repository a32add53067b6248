"""PPO on MountainCarContinuous-v0, with Stable-Baselines3 and an in-house implementation.

Each command is one of these functions. They are imported on first use, so that a command loads only
the libraries that it needs.
"""

from mountaincar_ppo.errors import InputError, TrainingError
from mountaincar_ppo.version import __version__
lazy from mountaincar_ppo.article.api import check_article
lazy from mountaincar_ppo.evaluation.api import evaluate
lazy from mountaincar_ppo.lockstep.api import check_lockstep
lazy from mountaincar_ppo.reports.compare_runs import compare_runs
lazy from mountaincar_ppo.reports.results import results
lazy from mountaincar_ppo.runs.loading import load_policy
lazy from mountaincar_ppo.script_checker.api import check_script
lazy from mountaincar_ppo.training.api import resume, train
lazy from mountaincar_ppo.training.summary import conclude

__all__ = [
    "InputError",
    "TrainingError",
    "__version__",
    "check_article",
    "check_lockstep",
    "check_script",
    "compare_runs",
    "conclude",
    "evaluate",
    "load_policy",
    "results",
    "resume",
    "train",
]
