"""The checks that run on every script, by name and in order."""

from mountaincar_ppo.script_checker.checks import (
    episode_boundary,
    learning,
    policy_update,
    truncation,
)

CHECKS = {
    check.name: check
    for check in (
        truncation.TRUNCATION,
        policy_update.FIRST_RATIO,
        learning.LEARNING,
        episode_boundary.EPISODE_BOUNDARY,
        policy_update.ACTION_BOUNDS,
        policy_update.ENTROPY,
        policy_update.CLIPPED_SAMPLE,
        episode_boundary.AUTORESET,
    )
}
