"""Gymnasium wrappers for the article's task. They work in any Gymnasium or SB3 script.

Their attributes are private because `get_wrapper_attr` returns the outermost match: a public
`length` attribute would shadow the environment's.
"""

from wrappers.episode_replay import EpisodeReplay
from wrappers.episode_statistics import TOTALS, RawStatistics, ShapedReturn
from wrappers.stack import make_env
from wrappers.step_penalty import StepPenalty
from wrappers.timeout_as_termination import TimeoutAsTermination

__all__ = [
    "TOTALS",
    "EpisodeReplay",
    "RawStatistics",
    "ShapedReturn",
    "StepPenalty",
    "TimeoutAsTermination",
    "make_env",
]
