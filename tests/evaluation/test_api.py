"""The signature of `evaluate`."""

import dataclasses
import inspect

from mountaincar_ppo import evaluate
from mountaincar_ppo.evaluation.api import EvaluationOptions


def test_evaluate_documents_all_options_with_command_defaults():
    parameters = inspect.signature(evaluate).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    assert defaults == dataclasses.asdict(EvaluationOptions())
    assert [name for name in parameters if f":param {name}:" not in evaluate.__doc__] == []
