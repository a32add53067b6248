"""Separation of custom callbacks' TensorBoard summaries from the run's built-in tags."""

from typing import Any

from tensorboard.plugins.hparams import plugin_data_pb2

from mountaincar_ppo.runs.tensorboard import (
    CALLBACK_PREFIX,
    FINAL_RETURN_TAG,
    HPARAMS_TAG,
    MEDIA_ERROR_TAG,
)

_RESERVED_NAMES = {
    "episode": "shaped_return raw_return length success",
    "rollout": "ep_rew_mean ep_len_mean success_rate actions advantages",
    "eval": "mean_reward mean_ep_length success_rate",
    "policy": "action_heatmap value_heatmap episode",
    "final": "score shaped_return raw_return length success_rate",
    "time": "fps",
    "train": (
        "approx_kl clip_fraction clip_range clip_range_vf entropy_loss explained_variance"
        " learning_rate loss policy_gradient_loss std value_loss"
        " is_line_search_success kl_divergence_loss policy_objective"
    ),
}
RESERVED_TAGS = {
    f"{section}/{name}" for section, names in _RESERVED_NAMES.items() for name in names.split()
}
RESERVED_TAGS |= {"settings", "custom_scalars__config__", FINAL_RETURN_TAG, MEDIA_ERROR_TAG}


def prefix_reserved_tags(summary: Any) -> None:
    """Prefix each tag in `summary` that the run also writes.

    For example, `EvalCallback` writes `eval/mean_reward`, and TensorBoard would merge both curves.
    """
    for value in summary.value:
        if value.tag in RESERVED_TAGS:
            value.tag = CALLBACK_PREFIX + value.tag


def extract_hparams(summary: Any) -> dict[str, Any] | None:
    """Return the hyperparameters in `summary`, or None if it is not part of an `HParam`.

    SB3 writes an `HParam` as three summaries. They must not reach the event file, because the first
    would hide the HParams columns of every other run.
    """
    if not any(value.tag.startswith("_hparams_/") for value in summary.value):
        return None
    hparams = {}
    for value in summary.value:
        if value.tag == HPARAMS_TAG:
            data = plugin_data_pb2.HParamsPluginData.FromString(value.metadata.plugin_data.content)
            for key, hparam in data.session_start_info.hparams.items():
                if field_name := hparam.WhichOneof("kind"):
                    hparams[key] = getattr(hparam, field_name)
    return hparams
