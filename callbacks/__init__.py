"""Stand-alone callbacks, which work in any Stable-Baselines3 script."""

from callbacks.after_update import AfterUpdateCallback
from callbacks.clip_stored_actions import ClipStoredActionsCallback
from callbacks.episode_return import EpisodeReturnCallback

__all__ = ["AfterUpdateCallback", "ClipStoredActionsCallback", "EpisodeReturnCallback"]
