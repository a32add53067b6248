"""Export of a policy to an ONNX graph that computes its deterministic actions."""

import json
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from mountaincar_ppo.policies.conventions import CLIP, VARIANCE_EPSILON, get_layer_names
from mountaincar_ppo.policies.numpy_policy import NumpyPolicy

INPUT, OUTPUT = "observations", "actions"
INPUT_ORDER_KEY = "input_order"  # in the model's metadata
OPSET, IR_VERSION = 13, 7  # old versions, which most runtimes support


class _GraphBuilder:
    """A sequential graph: each node takes the previous node's output and some constants."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._last_output = INPUT

    def add_node(
        self, op_type: str, *constants: ArrayLike, output: str = "", **attributes: Any
    ) -> None:
        inputs = [self._last_output]
        for constant in constants:
            inputs.append(f"constant_{len(self.constants)}")
            array = np.asarray(constant, np.float32)
            self.constants.append(numpy_helper.from_array(array, inputs[-1]))
        self._last_output = output or f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [self._last_output], **attributes))


def serialize_onnx(policy: NumpyPolicy) -> bytes:
    """Serialize a policy as an ONNX model.

    :param policy: The policy.
    :return: A model equivalent to `policy.predict(observations, deterministic=True)`, with the
        order of its inputs as a JSON list in the metadata.
    """
    model, settings, spaces = policy.model, policy.settings, policy.spaces
    builder = _GraphBuilder()
    if settings.normalize_obs:
        # Subtract in two terms: float32 would round a mean that is large relative to the std.
        rounded_mean = model["obs_rms.mean"].astype(np.float32)
        builder.add_node("Sub", rounded_mean)
        builder.add_node("Sub", model["obs_rms.mean"] - rounded_mean)
        builder.add_node("Div", np.sqrt(model["obs_rms.var"] + VARIANCE_EPSILON))
        builder.add_node("Clip", -CLIP, CLIP)
    layer_names, _ = get_layer_names(settings)
    for name in layer_names:
        builder.add_node("Gemm", model[f"{name}.weight"].T, model[f"{name}.bias"])
        if name != layer_names[-1]:
            builder.add_node("Relu" if settings.activation_fn == "relu" else "Tanh")
    if spaces.is_discrete:
        builder.add_node("ArgMax", output=OUTPUT, axis=1, keepdims=0)
    else:
        _add_continuous_head(builder, policy)

    action_type = TensorProto.INT64 if spaces.is_discrete else TensorProto.FLOAT
    graph = helper.make_graph(
        builder.nodes,
        "policy",
        [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["batch", spaces.n_observations])],
        [helper.make_tensor_value_info(OUTPUT, action_type, ["batch", *spaces.action_low.shape])],
        builder.constants,
    )
    opsets = [helper.make_opsetid("", OPSET)]
    onnx_model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    helper.set_model_props(onnx_model, {INPUT_ORDER_KEY: json.dumps(spaces.describe_inputs())})
    return bytes(onnx_model.SerializeToString())


def _add_continuous_head(builder: _GraphBuilder, policy: NumpyPolicy) -> None:
    low, high = policy.spaces.action_low, policy.spaces.action_high
    if policy.settings.tanh_mean:
        builder.add_node("Tanh")
    if policy.settings.rescale_actions:
        builder.add_node("Mul", (high - low) / 2)
        builder.add_node("Add", (high + low) / 2)
    builder.add_node("Max", low)
    builder.add_node("Min", high, output=OUTPUT)
