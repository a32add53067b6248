"""Read the losses and other metrics of a run's updates from its TensorBoard event files.

TensorBoard's loader parses every event and computes its checksums in Python. This reader parses
only the records that contain a requested tag.
"""

import math
import struct
from collections.abc import Iterator

import numpy as np
from tensorboard.compat.proto import event_pb2

from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.runs.file_utils import wrap_read_errors
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.runs.tensorboard import list_event_files

# SB3's algorithms log the same metric under different tags. The first that a run has is used.
METRIC_TAGS = {
    "Policy loss": ("train/policy_gradient_loss", "train/policy_loss", "train/actor_loss"),
    "Value loss": ("train/value_loss", "train/critic_loss", "train/loss"),
    "KL divergence": ("train/approx_kl", "train/kl_divergence_loss"),
    "Explained variance": ("train/explained_variance",),
}
MAX_POINTS = 1000  # per metric and event file
_RECORD_HEADER = struct.Struct("<Q4x")  # the length of the data, and the length's checksum
_CHECKSUM_SIZE = 4


def read_training_metrics(run: Run) -> dict[str, tuple[Array, Array]]:
    """Read the metrics in `METRIC_TAGS` that a run has logged.

    :param run: A run in any format.
    :return: The steps and the finite values, by metric. Steps include those of a `trained_agent`.
    :raises InputError: If an event cannot be parsed.
    """
    points_by_metric: dict[str, dict[int, float]] = {metric: {} for metric in METRIC_TAGS}
    for path in list_event_files(run.path):
        with wrap_read_errors(path):
            records = [record for record in _iter_records(path.read_bytes()) if b"train/" in record]
            for metric, tags in METRIC_TAGS.items():
                all_points = (_parse_points(records, tag) for tag in tags)
                points_by_metric[metric] |= next(filter(None, all_points), {})
    step_offset = run.config.agent_steps - run.tensorboard_offset
    curves = {}
    for metric, points in points_by_metric.items():
        if finite_points := sorted(item for item in points.items() if math.isfinite(item[1])):
            steps, values = np.transpose(finite_points)
            curves[metric] = steps + step_offset, values
    return curves


def _iter_records(content: bytes) -> Iterator[bytes]:
    """Yield the data of each complete record of a TFRecord file."""
    offset = 0
    while (start := offset + _RECORD_HEADER.size) <= len(content):
        (length,) = _RECORD_HEADER.unpack_from(content, offset)
        offset = start + length + _CHECKSUM_SIZE
        if offset <= len(content):
            yield content[start : start + length]


def _parse_points(records: list[bytes], tag: str) -> dict[int, float]:
    """Return the scalars of `tag` by step, from at most `MAX_POINTS` evenly spaced records."""
    encoded_tag = tag.encode()
    matches = [record for record in records if encoded_tag in record]
    indices = np.linspace(0, len(matches) - 1, min(len(matches), MAX_POINTS)).round().astype(int)
    events = (event_pb2.Event.FromString(matches[index]) for index in indices)
    return {
        event.step: value.simple_value
        for event in events
        for value in event.summary.value
        if value.tag == tag and value.HasField("simple_value")
    }
