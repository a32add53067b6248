"""A rule-based policy, as a baseline for trained ones.

python evaluate.py --policy examples.my_controller.push_with_the_motion
"""

from collections.abc import Sequence


def push_with_the_motion(observation: Sequence[float]) -> float:
    """Apply the maximum force in the direction of the velocity."""
    _position, velocity = observation
    return 1.0 if velocity > 0 else -1.0
