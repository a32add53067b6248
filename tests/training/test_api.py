"""The signatures and docstrings of `train` and `resume`."""

import inspect
import re
from pathlib import Path

import pytest

from mountaincar_ppo import resume, train
from mountaincar_ppo.training.planning import plan_resume, plan_training
from tests.helpers import SMALL_SETTINGS


@pytest.mark.parametrize(("function", "planner"), [(train, plan_training), (resume, plan_resume)])
def test_function_and_command_have_same_documented_parameters(function, planner):
    signature = inspect.signature(function)
    parameters = dict(signature.parameters)
    del parameters["tensorboard"]  # The dashboard is not part of the plan.
    assert parameters == dict(inspect.signature(planner).parameters)
    assert signature.return_annotation == list[Path]
    assert re.findall(r":param (\w+):", function.__doc__) == list(signature.parameters)


def test_warning_points_to_caller(tmp_path, monkeypatch):
    monkeypatch.setattr("mountaincar_ppo.training.planning.list_env_warnings", lambda *_: ["text"])
    with pytest.warns(UserWarning, match="text") as records:
        train("inhouse", n_timesteps=64, hyperparams=SMALL_SETTINGS, log_folder=tmp_path)
    assert [record.filename for record in records] == [__file__]
