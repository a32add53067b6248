"""Torch function modes that observe a script's updates, or adapt its devices and shapes."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from mountaincar_ppo.script_checker.instrumentation.session import Session, get_call_stack
from mountaincar_ppo.script_checker.probe_envs import ImpulseRewardProbe, RealEnvSpec
from mountaincar_ppo.script_checker.trace import Trace, UpdateRecord

MIN_ACTION_SAMPLES = 16  # for identifying a tensor as the actions
OUTLIER_RATIO_ERROR = 0.05
MIN_LOG_RATIO_BOUND = -3.0  # ε ≤ 0.95; a lower bound belongs to a clamp of log_std
ACTION_DECIMALS = 6  # for matching a tensor's values with the environment's actions
MIN_COSINE_SIMILARITY = 0.999  # for two gradients to count as parallel
MULTIPLY_OPS = {"mul", "rmul"}
SUBTRACT_OPS = {"sub", "rsub"}
LOSS_OPS = {"mse_loss", "smooth_l1_loss", "huber_loss"}
ELEMENTWISE_OPS = {"add", "div", *MULTIPLY_OPS, *SUBTRACT_OPS, *LOSS_OPS}
GAUSSIAN_CDF_OPS = {"erf", "erfc", "special_ndtr", "special_log_ndtr"}
DEVICE_OPS = {"device", "to", "_parse_to"}
RATIO_CONFOUNDERS = {
    "dropout": "dropout",
    "batch_norm": "batch normalization",
    **dict.fromkeys(["lstm", "lstm_cell", "gru", "gru_cell"], "a recurrent network"),
}


class ClampedRatio(NamedTuple):
    tensor: Tensor  # the input of the clamp
    is_log_ratio: bool


def create_torch_modes(session: Session) -> list[TorchFunctionMode]:
    """Return only the modes that the run needs, as each slows torch. The last is called first."""
    probe = session.config.probe
    modes: list[TorchFunctionMode] = []
    if session.options.force_cpu:
        modes.append(ForceCpuMode())
    if session.options.fix_broadcasts and not isinstance(probe, RealEnvSpec):
        modes.append(FixBroadcastMode(session.trace))
    if session.config.record_updates:
        modes.append(RatioHook(session))
    if isinstance(probe, ImpulseRewardProbe):
        modes.append(AdvantageHook(session.trace))
    return modes


class ForceCpuMode(TorchFunctionMode):
    """Replaces every GPU device with the CPU."""

    def __init__(self) -> None:
        for name in ("set_device", "synchronize", "empty_cache"):
            setattr(torch.cuda, name, lambda *_, **__: None)
        for name in ("FloatTensor", "DoubleTensor", "LongTensor"):
            setattr(torch.cuda, name, getattr(torch, name))
        vars(torch.cuda)["get_device_name"] = lambda *_: "cpu"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = dict(kwargs or {})
        if name == "cuda":
            return args[0]
        if name in DEVICE_OPS:
            args = [_replace_gpu_device(argument) for argument in args]
        if "device" in kwargs:
            kwargs["device"] = _replace_gpu_device(kwargs["device"])
        return func(*args, **kwargs)


class FixBroadcastMode(TorchFunctionMode):
    """Prevents shapes (B, 1) and (B,) from broadcasting to (B, B), which would mask other bugs."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _get_op_name(func)
        if _is_differentiable_elementwise_op(name, args) and _has_batch_axis(args[0], self._trace):
            left, right, *rest = args
            args = (_match_shape(left, right, name), _match_shape(right, left, name), *rest)
        return func(*args, **(kwargs or {}))


class AdvantageHook(TorchFunctionMode):
    """Freezes the networks, and records the advantages of each minibatch.

    Where the ratio is 1, the gradient of the loss with respect to it is −advantage / batch size,
    however the script computes the advantage. The same holds for the log-ratio.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        register_optimizer_step_pre_hook(
            lambda optimizer, *_: optimizer.zero_grad(set_to_none=True)
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        ratio = _find_clamped_ratio(_get_op_name(func), args, kwargs)
        if ratio is not None:
            ratio.tensor.register_hook(self._record_advantages)
        return func(*args, **kwargs)

    def _record_advantages(self, gradient: Tensor) -> None:
        # A script may compute one ratio per action dimension.
        per_sample = gradient.sum(-1) if gradient.dim() > 1 else gradient.reshape(-1)
        advantages = -per_sample.flatten() * per_sample.numel()
        self._trace.advantages.append(advantages.numpy(force=True))


class RatioHook(TorchFunctionMode):
    """Records the ratio, the actions and the loss of each update's first minibatch."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._trace = session.trace
        self._entropy_hook = EntropyCoefficientHook()
        self._last_ratio_step = 0
        self._confounder = ""
        self._fraction_at_bounds: float | None = None
        self._uses_gaussian_cdf = False
        self._pending_ratio: Tensor | None = None  # until its loss is recorded
        self._clipped_ratio: Tensor | None = None
        self._parameter_update_steps: dict[int, int] = {}  # `n_steps`, by `id(parameter)`
        register_optimizer_step_post_hook(self._on_optimizer_step)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _get_op_name(func)
        kwargs = kwargs or {}
        ratio = _find_clamped_ratio(name, args, kwargs)
        if ratio is not None:
            self._record_ratio(ratio)
            self._clipped_ratio = func(*args, **kwargs)
            return self._clipped_ratio

        if _is_differentiable_elementwise_op(name, args):
            self._record_broadcast(args[0], args[1])
            if name in SUBTRACT_OPS:
                self._record_actions(args[1] if args[0].requires_grad else args[0])
        elif name == "backward":
            self._record_loss(args[0])
        elif name in ("softmax", "log_softmax") and args:
            self._entropy_hook.record_logits(args[0])
        elif name in GAUSSIAN_CDF_OPS:
            self._uses_gaussian_cdf = True
        elif name in RATIO_CONFOUNDERS and kwargs.get("p") != 0:
            self._confounder = RATIO_CONFOUNDERS[name]
        return func(*args, **kwargs)

    def _on_optimizer_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._parameter_update_steps[id(parameter)] = self._trace.n_steps

    def _is_new_update(self) -> bool:
        return self._trace.n_steps != self._last_ratio_step

    def _record_ratio(self, ratio: ClampedRatio) -> None:
        if not self._is_new_update():
            return
        self._last_ratio_step = self._trace.n_steps
        values = ratio.tensor.detach()
        errors = (values.expm1() if ratio.is_log_ratio else values - 1).abs()
        has_stepped = any(  # A step on the critic alone cannot change the ratio.
            self._parameter_update_steps.get(id(parameter)) == self._trace.n_steps
            for parameter in _iter_parameters(ratio.tensor)
        )
        update = UpdateRecord(
            ratio_location=get_call_stack()[0],
            max_ratio_error=errors.max().item(),
            outlier_fraction=(errors > OUTLIER_RATIO_ERROR).float().mean().item(),
            confounder="an earlier optimizer step" if has_stepped else self._confounder,
            fraction_at_bounds=None if self._uses_gaussian_cdf else self._fraction_at_bounds,
        )
        self._trace.updates.append(update)
        self._pending_ratio = ratio.tensor
        self._fraction_at_bounds = None

    def _record_loss(self, loss: Tensor) -> None:
        ratio = self._pending_ratio
        if ratio is None or loss.numel() != 1 or ratio.grad_fn not in _list_graph_nodes(loss):
            return
        self._pending_ratio = None
        update = self._trace.updates[-1]
        update.loss_location = get_call_stack()[0]
        update.entropy_coefficient = self._entropy_hook.estimate_coefficient(loss, ratio)

    def _record_actions(self, tensor: Tensor) -> None:
        """Record the fraction at the bounds, if `tensor` is the actions in `actions - mean`."""
        is_batch = tensor.numel() >= MIN_ACTION_SAMPLES and tensor.is_floating_point()
        if not (is_batch and self._is_new_update()) or tensor.requires_grad:
            return
        values = tensor.double().numpy().round(ACTION_DECIMALS)
        for actions in filter(None, (self._session.raw_actions, self._session.scaled_actions)):
            env_values = np.round(actions, ACTION_DECIMALS)
            low, high = env_values.min(), env_values.max()
            interior = values[(low < values) & (values < high)]
            if len(interior) and np.isin(interior, env_values).mean() > 0.5:
                self._fraction_at_bounds = float(np.isin(values, (low, high)).mean())

    def _record_broadcast(self, left: Tensor, right: Tensor) -> None:
        if self._trace.broadcast_message or not _has_batch_axis(left, self._trace):
            return
        for batch, other in ((left, right), (right, left)):
            # The advantages may already have been broadcast, in an operation without gradients.
            is_ratio_and_square = batch is self._clipped_ratio and _is_batch_and_square(
                batch, other
            )
            if is_ratio_and_square or _is_row_and_column(batch, other):
                self._trace.broadcast_message = (
                    f"At {get_call_stack()[0]}, shapes {tuple(other.shape)} and"
                    f" {tuple(batch.shape)} broadcast to {len(batch)}×{len(batch)}."
                )


class EntropyCoefficientHook:
    """Estimates the entropy coefficient of a loss, however the script computes the entropy.

    With the ratio's gradient set to zero, the remaining gradient is compared with the entropy's.
    """

    def __init__(self) -> None:
        self._distributions: list[Distribution] = []
        original_init = Distribution.__init__

        def init_distribution(distribution: Distribution, *args: Any, **kwargs: Any) -> None:
            original_init(distribution, *args, **kwargs)
            if torch.is_grad_enabled():
                self._distributions = [*self._distributions[-3:], distribution]

        setattr(Distribution, "__init__", init_distribution)  # noqa: B010

    def record_logits(self, logits: Tensor) -> None:
        if logits.requires_grad:
            Categorical(logits=logits, validate_args=False)  # `init_distribution` stores it.

    def estimate_coefficient(self, loss: Tensor, ratio: Tensor) -> float | None:
        """Return the coefficient of the entropy in `loss`, or None if it is undetermined."""
        parameters = list(_iter_parameters(ratio))
        handle = ratio.register_hook(torch.zeros_like)
        residuals = _compute_gradients(loss, parameters)
        handle.remove()
        for distribution in reversed(self._distributions):
            # The graph may have been freed, or the entropy may have no closed form.
            with suppress(RuntimeError, NotImplementedError):
                entropies = torch.atleast_1d(distribution.entropy())
                entropy = entropies.sum() / len(entropies)  # summed over action dimensions
                factor = _find_scale_factor(residuals, _compute_gradients(entropy, parameters))
                if factor is not None:
                    return factor
        return None if all(residual.any() for residual in residuals) else 0.0


def _find_scale_factor(residuals: list[Tensor], entropy_gradients: list[Tensor]) -> float | None:
    """Return the factor of the largest parallel pair, since a critic may share other parameters."""
    pairs = [pair for pair in zip(residuals, entropy_gradients, strict=True) if pair[1].any()]
    for residual, gradient in sorted(pairs, key=lambda pair: -pair[0].numel()):
        if not residual.any():
            return 0.0
        if abs(residual @ gradient) > MIN_COSINE_SIMILARITY * residual.norm() * gradient.norm():
            return float(residual @ gradient / (gradient @ gradient))
    return None


def _compute_gradients(output: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    gradients = torch.autograd.grad(output, parameters, retain_graph=True, materialize_grads=True)
    return [gradient.flatten().double() for gradient in gradients]


def _iter_parameters(output: Tensor) -> Iterator[Tensor]:
    return (node.variable for node in _list_graph_nodes(output) if hasattr(node, "variable"))


def _list_graph_nodes(output: Tensor) -> list[Any]:
    """Return the autograd nodes on which `output` depends."""
    visited: dict[Any, None] = {}
    stack: list[Any] = [output.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in visited:
            visited[node] = None
            stack += [input_node for input_node, _ in node.next_functions]
    return list(visited)


def _find_clamped_ratio(op_name: str, args: Any, kwargs: dict[str, Any]) -> ClampedRatio | None:
    """Identify PPO's ratio as the input of a differentiable clamp to 1 ± ε or log(1 ± ε)."""
    if op_name not in ("clamp", "clip"):
        return None
    arguments = dict(zip(("input", "min", "max"), args, strict=False)) | kwargs
    tensor: Tensor = arguments["input"]
    bounds: list[Any] = [arguments.get("min"), arguments.get("max")]
    if not tensor.requires_grad or not all(map(_is_scalar, bounds)):
        return None
    low, high = map(float, bounds)
    is_log_ratio = MIN_LOG_RATIO_BOUND < low < 0 < high < 1
    if is_log_ratio:
        low, high = math.exp(low), math.exp(high)
    is_centered_on_one = 0 < low < 1 and abs(low + high - 2) < 1e-6
    return ClampedRatio(tensor, is_log_ratio) if is_centered_on_one else None


def _is_scalar(value: Any) -> bool:
    return value is not None and torch.as_tensor(value).numel() == 1


def _get_op_name(func: Any) -> str:
    return str(getattr(func, "__name__", "")).strip("_")


def _replace_gpu_device(argument: Any) -> Any:
    is_gpu = isinstance(argument, str | torch.device) and str(argument).startswith(("cuda", "mps"))
    return "cpu" if is_gpu else argument


def _is_differentiable_elementwise_op(op_name: str, args: Any) -> bool:
    if op_name not in ELEMENTWISE_OPS or len(args) < 2 or not torch.is_grad_enabled():
        return False
    left, right = args[:2]
    are_tensors = isinstance(left, Tensor) and isinstance(right, Tensor)
    return are_tensors and (left.requires_grad or right.requires_grad)


def _has_batch_axis(tensor: Tensor, trace: Trace) -> bool:
    """Return whether the first axis of `tensor` is too long to be the action dimension."""
    return tensor.dim() > 0 and all(len(tensor) > env.action_size for env in trace.envs.values())


def _is_row_and_column(row: Tensor, column: Tensor) -> bool:
    return row.dim() == 1 and column.shape == (len(row), 1)


def _is_batch_and_square(batch: Tensor, square: Tensor) -> bool:
    size = batch.numel()
    return batch.shape in ((size,), (size, 1)) and square.shape == (size, size)


def _match_shape(tensor: Tensor, other: Tensor, op_name: str) -> Tensor:
    """Reduce `tensor` to one value per sample, if it would broadcast with `other` to (B, B)."""
    if _is_row_and_column(other, tensor):
        return tensor[:, 0]
    # If the advantages were already broadcast, their diagonal holds the intended values.
    if op_name in MULTIPLY_OPS and not tensor.requires_grad and _is_batch_and_square(other, tensor):
        return tensor.diagonal().reshape(other.shape)
    return tensor
