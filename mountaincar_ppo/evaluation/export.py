"""Export of a run's model for use without this package."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from mountaincar_ppo.envs.spaces import get_model_spaces
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.evaluation.output_files import write_files
from mountaincar_ppo.evaluation.policy_loader import EvaluationTarget
from mountaincar_ppo.policies.adapters import TrainedPolicy
from mountaincar_ppo.policies.numpy_policy import NumpyPolicy
from mountaincar_ppo.runs.loading import load_run_policy
from mountaincar_ppo.runs.run import SB3_MODEL, Run
lazy from mountaincar_ppo.policies.onnx_export import serialize_onnx
lazy from mountaincar_ppo.sb3.export import export_sb3_files


def export_model(
    targets: Sequence[EvaluationTarget], sb3_directory: Path | None, onnx_path: Path | None
) -> list[str]:
    """Write the requested exports of one model: either all of them, or none.

    :param targets: The selected policies, of which exactly one must be a run's model.
    :param sb3_directory: The value of `--export-sb3`.
    :param onnx_path: The value of `--export-onnx`.
    :return: A message for each export and, if observations are flattened, their order.
    :raises InputError: If there is not exactly one model, or a format cannot represent it.
    """
    run, policy = _get_single_model(targets, "--export-sb3" if sb3_directory else "--export-onnx")
    contents = {}
    model_paths = []
    if onnx_path:
        contents[onnx_path] = _serialize_onnx(run, policy)
        model_paths.append(onnx_path)
    if sb3_directory:
        for name, content in export_sb3_files(run.config, policy.model).items():
            contents[sb3_directory / name] = content
        model_paths.append(sb3_directory / SB3_MODEL)
    write_files(contents)
    has_wrapper = run.config.settings.env_wrapper
    warning = " The file does not include the run's env_wrapper." if has_wrapper else ""
    messages = [f"Wrote {path} from {run.path}.{warning}" for path in model_paths]
    spaces = get_model_spaces(policy.model)
    if spaces.source_space is not None:
        messages.append(f"Input order: {'; '.join(spaces.describe_inputs())}.")
    return messages


def _serialize_onnx(run: Run, policy: TrainedPolicy) -> bytes:
    if not isinstance(policy, NumpyPolicy):
        raise InputError(
            f"--export-onnx does not support the policy of {run.path} ({run.config.algo}), only"
            " a plain MLP of ppo, inhouse or trpo with Box or Discrete actions. Use --export-sb3"
        )
    if not find_spec("onnx"):
        raise InputError('--export-onnx needs ONNX: run `pip install ".[onnx]"` in the clone')
    return serialize_onnx(policy)


def _get_single_model(targets: Sequence[EvaluationTarget], flag: str) -> tuple[Run, TrainedPolicy]:
    models = [
        (target.run, target.model_file) for target in targets if target.run and target.model_file
    ]
    if not models:
        raise InputError(f"{flag} takes a run directory, got {targets[0].name}")
    run, model_file = models[0]
    if (run_count := len({run for run, _ in models})) > 1:
        raise InputError(f"{flag} takes one run, got {run_count}; name one, such as {run.path}")
    if len(models) > 1:
        raise InputError(
            f"{flag} takes one snapshot, got {len(models)}; pass its step to --load-checkpoint"
        )
    return run, load_run_policy(run, model_file)
