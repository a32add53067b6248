"""Encoding of TensorBoard events as bytes.

Bytes can be appended without buffering, and truncated to a checkpoint on resume. TensorBoard's
`RecordWriter` computes checksums in Python, and is slow to import (see docs/performance.md).
"""

import io
import re
import struct
import textwrap
import time
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from PIL import Image
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams import plugin_data_pb2
lazy from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.values import Schedule, format_value
from mountaincar_ppo.config.yaml_io import dump_yaml
from mountaincar_ppo.numerics.arrays import Array

EVENT_FILE_PREFIX = "events.out.tfevents."
_EVENT_FILE_PATTERN = re.compile(re.escape(EVENT_FILE_PREFIX) + r"\d+\.\d{6}")
HPARAMS_TAG = "_hparams_/session_start_info"
CALLBACK_PREFIX = "callback/"  # for a custom tag that collides with a built-in one
MEDIA_ERROR_TAG = "media_error"
# HParams shows the first five tags in code point order, in which this group precedes `episode/`.
# Time Series sorts "/" before any other character, so it still opens on `episode/`.
FINAL_RETURN_TAG = "episode-return/final"
MEDIAN_TAG = "episode-return/median"
QUARTILE_TAGS = ("episode-return/q25", MEDIAN_TAG, "episode-return/q75")
N_HISTOGRAM_BINS = 30
CHARTS = {
    "Episodes": {
        "Shaped return": ["episode/shaped_return"],
        "Mean shaped return: training and evaluation": ["rollout/ep_rew_mean", "eval/mean_reward"],
        "Episode length": ["episode/length"],
    },
    "Updates": {
        "Policy standard deviation": ["train/std"],
        "Approximate KL divergence": ["train/approx_kl"],
        "Clip fraction": ["train/clip_fraction"],
    },
}


def list_event_files(directory: Path) -> list[Path]:
    """Return the run's event files, oldest first, without those that custom callbacks wrote."""
    return sorted(path for path in directory.iterdir() if _EVENT_FILE_PATTERN.fullmatch(path.name))


def get_first_event_filename(directory: Path) -> str:
    """Return the name of the oldest event file. Its timestamp, unlike mtime, survives copying."""
    return min((path.name for path in list_event_files(directory)), default="")


def get_next_event_path(directory: Path) -> Path:
    """Return a path that sorts after every event file, even if the clock was set back.

    TensorBoard reads the files in the order of their names.
    """
    timestamps = [
        float(path.name.removeprefix(EVENT_FILE_PREFIX)) + 1 for path in list_event_files(directory)
    ]
    return directory / f"{EVENT_FILE_PREFIX}{max([time.time(), *timestamps]):.6f}"


def encode_start_events(first_step: int) -> bytes:
    """Encode a file header, which makes a running TensorBoard purge steps from `first_step` on."""
    start = event_pb2.Event(step=first_step)
    start.session_log.status = event_pb2.SessionLog.START
    # TensorBoard ignores the first START event that it reads, so write two.
    return _encode_record(event_pb2.Event(file_version="brain.Event:2")) + 2 * _encode_record(start)


def read_settings_text(path: Path) -> str:
    """Read the text of the `settings` tag from the event file `path`."""
    for event in LegacyEventFileLoader(str(path)).Load():
        for value in event.summary.value:
            if value.tag == "settings":
                return str(value.tensor.string_val[0], "utf-8")
    raise LookupError(f"{path} has no 'settings' tag")


def encode_layout_event() -> bytes:
    """Encode `CHARTS` as the layout of the Custom Scalars tab."""
    layout = layout_pb2.Layout()
    for category_title, charts in CHARTS.items():
        category = layout.category.add(title=category_title)
        for title, tags in charts.items():
            category.chart.add(title=title).multiline.tag.extend(tags)
    return _encode_layout(layout)


def encode_quartile_layout_event() -> bytes:
    """Encode a Custom Scalars chart that draws `QUARTILE_TAGS` as a line within a band."""
    layout = layout_pb2.Layout()
    category = layout.category.add(title="Episodes")  # TensorBoard merges it with the runs'.
    chart = category.chart.add(title="Median return and interquartile range")
    lower, median, upper = QUARTILE_TAGS
    chart.margin.series.add(value=median, lower=lower, upper=upper)
    return _encode_layout(layout)


def _encode_layout(layout: layout_pb2.Layout) -> bytes:
    return _encode_tensor_event(
        "custom_scalars", "custom_scalars__config__", layout.SerializeToString()
    )


def encode_description_events(config: RunConfig) -> bytes:
    """Encode the chart layout, and the settings of `config` as text."""
    return encode_layout_event() + encode_text_event(
        "settings", config.settings.to_dict(config.algo)
    )


def encode_text_event(tag: str, values: dict[str, Any]) -> bytes:
    """Encode `values` as YAML for the Text tab."""
    code_block = textwrap.indent(dump_yaml(values), "    ")  # Disables Markdown.
    return _encode_tensor_event("text", tag, code_block.encode())


def encode_hparams_event(config: RunConfig, custom_hparams: Mapping[str, Any]) -> bytes:
    """Encode the run's row in the HParams tab.

    A schedule becomes a number and a flag, because one string value makes a column non-numeric.
    """
    values = {"variant": config.variant, **config.get_identity()}
    for key, serialized in config.settings.to_dict(config.algo).items():
        setting = config.settings.algo_kwargs.get(key, getattr(config.settings, key, None))
        if isinstance(setting, Schedule):
            values[key] = setting.start
            values[f"{key}_falls"] = setting.is_linear
        elif setting is not None:
            values[key] = serialized
    for key, value in custom_hparams.items():
        values[f"{CALLBACK_PREFIX}{key}" if key in values else key] = value

    data = plugin_data_pb2.HParamsPluginData()
    for key, value in values.items():
        hparam = data.session_start_info.hparams[key]
        if isinstance(value, bool) or not isinstance(value, int | float):
            hparam.string_value = format_value(value)
        else:
            hparam.number_value = value
    return _encode_tensor_event("hparams", HPARAMS_TAG, b"", data.SerializeToString())


def encode_scalars_event(step: int, scalars: Mapping[str, float]) -> bytes:
    event, values = _get_scalars_template(tuple(scalars))
    event.step = step
    for value, scalar in zip(values, scalars.values(), strict=True):
        value.simple_value = scalar
    return _encode_record(event)


@lru_cache
def _get_scalars_template(tags: tuple[str, ...]) -> tuple[event_pb2.Event, list[Any]]:
    """Return a reusable event with these `tags`, and its values. Creating one is slow."""
    event = event_pb2.Event()
    return event, [event.summary.value.add(tag=tag) for tag in tags]


def create_histogram_summary(tag: str, samples: Array) -> summary_pb2.Summary:
    """Return a histogram of all elements of `samples`."""
    values = samples.astype(np.float64).ravel()
    counts, edges = np.histogram(values, N_HISTOGRAM_BINS)
    histogram = summary_pb2.HistogramProto(
        min=edges[0],
        max=edges[-1],
        num=len(values),
        sum=values.sum(),
        sum_squares=np.square(values).sum(),
        bucket_limit=edges[1:].tolist(),
        bucket=counts.tolist(),
    )
    return summary_pb2.Summary(value=[{"tag": tag, "histo": histogram}])


def create_image_summary(tag: str, encoded_image: bytes) -> summary_pb2.Summary:
    """Return the summary of a PNG or a GIF."""
    width, height = Image.open(io.BytesIO(encoded_image)).size
    image = summary_pb2.Summary.Image(
        width=width, height=height, colorspace=3, encoded_image_string=encoded_image
    )
    return summary_pb2.Summary(value=[{"tag": tag, "image": image}])


def encode_summary_event(step: int, summary: object) -> bytes:
    return _encode_record(event_pb2.Event(step=step, summary=summary))


def _encode_tensor_event(plugin: str, tag: str, content: bytes, plugin_data: bytes = b"") -> bytes:
    event = event_pb2.Event()
    value = event.summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = plugin
    value.metadata.plugin_data.content = plugin_data
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.string_val.append(content)
    return _encode_record(event)


def _encode_record(event: event_pb2.Event) -> bytes:
    """Encode `event` as a TFRecord: the length and the data, each followed by its checksum."""
    event.wall_time = time.time()
    data: bytes = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _compute_masked_crc(length) + data + _compute_masked_crc(data)


def _compute_masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    rotated = crc >> 15 | crc << 17
    return struct.pack("<I", (rotated + 0xA282EAD8) & 0xFFFFFFFF)
