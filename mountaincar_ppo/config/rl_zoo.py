"""Conversion of RL Zoo's hyperparameter entries to settings, without `eval`."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from mountaincar_ppo.config.algorithms import ALGORITHMS, is_class_key
from mountaincar_ppo.config.values import get_import_path
from mountaincar_ppo.errors import InputError

POLICY_KEYS = ("log_std_init", "net_arch", "lstm_hidden_size")
# The arguments of RL Zoo that are supported only at their default value.
FIXED_ARGUMENTS = {"frame_stack": None, "vec_env_wrapper": None}
# Arguments of SB3's policies. At their default value they are dropped, which suits every trainer.
POLICY_DEFAULTS = {
    "enable_critic_lstm": True,
    "shared_lstm": False,
    "n_lstm_layers": 1,
    "full_std": True,
    "use_expln": False,
    "squash_output": False,
}


def is_entry(values: object) -> bool:
    """Return whether `values` is an RL Zoo entry: only those have a `policy` key."""
    return isinstance(values, dict) and isinstance(values.get("policy"), str)


def convert_entry(entry: Mapping[str, Any], algo: str) -> dict[str, Any]:
    """Convert an RL Zoo entry to settings.

    :param entry: The hyperparameters of one environment.
    :param algo: The algorithm name.
    :return: The unvalidated settings, including the SB3 defaults of `algo`.
    :raises InputError: If the entry has an unsupported policy or argument.
    """
    algorithm = ALGORITHMS[algo]
    values = dict(entry)
    policy = values.pop("policy")
    expected = "MlpLstmPolicy" if algorithm.recurrent else "MlpPolicy"
    if algorithm.is_generic and policy == "LinearPolicy":  # ARS has two policies.
        values["policy"] = policy
    elif policy != expected:
        hints = {"MlpLstmPolicy": "use --algo ppo_lstm", "MlpPolicy": "use another --algo"}
        hint = hints.get(policy, "images are not supported, and other observations are flattened")
        raise InputError(f"policy should be {expected!r} for {algo}, got {policy!r:.40}; {hint}")
    for key in values:
        if key in ("policy_kwargs", "replay_buffer_kwargs"):
            values[key] = _parse_expression(key, values[key])
    if "monitor_kwargs" in values:
        values |= _convert_monitor_kwargs(
            _parse_expression("monitor_kwargs", values.pop("monitor_kwargs"))
        )
    if "normalize" in values:
        values["normalize"] = _convert_normalize(
            _parse_expression("normalize", values["normalize"])
        )
    if isinstance(clip_range_vf := values.get("clip_range_vf"), int | float) and clip_range_vf < 0:
        del values["clip_range_vf"]  # In RL Zoo, a negative value disables the clipping.
    return {**algorithm.sb3_defaults, **expand_policy_kwargs(_remove_fixed_arguments(values), algo)}


def expand_policy_kwargs(values: Mapping[str, Any], algo: str) -> dict[str, Any]:
    """Move each entry of `policy_kwargs` that has a setting of its own to that setting.

    The in-house PPO then understands it too. Classes are replaced with their import paths.

    >>> expand_policy_kwargs({"policy_kwargs": {"net_arch": [8], "activation_fn": "ELU"}}, "ppo")
    {'policy_kwargs': {'activation_fn': 'ELU'}, 'net_arch': [8]}
    """
    expanded = dict(values)
    if "policy_kwargs" not in values:
        return expanded
    kwargs = _parse_expression("policy_kwargs", values["policy_kwargs"])
    if not isinstance(kwargs, dict):
        raise InputError(f"policy_kwargs should be a mapping or dict(...), got {kwargs!r:.60}")
    remaining = expanded["policy_kwargs"] = {
        key: get_import_path(value) if is_class_key(key) and callable(value) else value
        for key, value in kwargs.items()
    }
    if ALGORITHMS[algo].is_generic:
        return expanded
    for key in POLICY_DEFAULTS.keys() & remaining.keys():
        if remaining[key] == POLICY_DEFAULTS[key]:
            del remaining[key]
    if "activation_fn" in remaining:
        pattern = r"((torch\.)?nn\.(modules\.activation\.)?)?(tanh|relu)"
        if match := re.fullmatch(pattern, str(remaining["activation_fn"]).lower()):
            expanded["activation_fn"] = match[4]
            del remaining["activation_fn"]
    expanded |= {key: remaining.pop(key) for key in POLICY_KEYS if key in remaining}
    match expanded.get("net_arch"):
        case [dict() as layers]:  # SB3 still accepts this deprecated form.
            expanded["net_arch"] = layers
    if "ortho_init" in remaining:
        expanded["init"] = "sb3" if remaining.pop("ortho_init") else "torch"
    match remaining.get("optimizer_kwargs"):
        case dict() as options if options.keys() <= {"eps"} and "optimizer_class" not in remaining:
            # With any `optimizer_kwargs`, SB3 uses torch's default `eps` instead of 1e-5.
            expanded["adam_eps"] = options.get("eps", 1e-8)
            del remaining["optimizer_kwargs"]
    return expanded


def _convert_monitor_kwargs(kwargs: Any) -> dict[str, Any]:
    if not (isinstance(kwargs, dict) and kwargs.keys() <= {"info_keywords"}):
        raise InputError(f"monitor_kwargs takes only info_keywords, got {kwargs!r:.60}")
    return kwargs


def _convert_normalize(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if unsupported := value.keys() - {"norm_obs", "norm_reward"}:
        raise InputError(f"normalize: {unsupported.pop()!r:.40} is not supported")
    norm_obs = bool(value.get("norm_obs", True))
    norm_reward = bool(value.get("norm_reward", True))
    if norm_obs == norm_reward:
        return norm_obs
    return "obs" if norm_obs else "reward"


def _remove_fixed_arguments(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` without the fixed arguments, which must have their default values."""
    for key in values.keys() & FIXED_ARGUMENTS.keys():
        if values[key] != FIXED_ARGUMENTS[key]:
            raise InputError(f"{key}: {values[key]!r:.40} is not supported")
    return {key: value for key, value in values.items() if key not in FIXED_ARGUMENTS}


def _parse_expression(key: str, value: Any) -> Any:
    """Parse a string that RL Zoo would pass to `eval`: literals, `dict(...)` and `nn.Name` only."""
    if not isinstance(value, str):
        return value
    try:
        return _convert_node(ast.parse(value.strip(), mode="eval").body)
    except SyntaxError, ValueError, TypeError, RecursionError, MemoryError:
        message = f"{key} may contain only literals, dict(...) and nn.Name, got {value!r:.80}"
        raise InputError(message) from None


def _convert_node(node: ast.expr | None) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {keyword.arg: _convert_node(keyword.value) for keyword in keywords}
        case ast.Dict(keys=keys, values=values):
            return dict(zip(map(_convert_node, keys), map(_convert_node, values), strict=True))
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_convert_node, items))
        case ast.Attribute(value=ast.Name(id="nn") | ast.Attribute(attr="nn"), attr=name):
            return name
    return ast.literal_eval(node or "")
