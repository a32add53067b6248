import json
import textwrap

import nbformat
import pytest

from mountaincar_ppo import InputError, check_script
from tests.script_checker.helpers import (
    detect_and_run,
)


def write_notebook(script, *sources):
    cells = [nbformat.v4.new_markdown_cell("# 策略")]
    cells += [nbformat.v4.new_code_cell(textwrap.dedent(source)) for source in sources]
    return script(nbformat.writes(nbformat.v4.new_notebook(cells=cells)), "策略 1.ipynb")


TWO_ENV_CELLS = (
    """
    %matplotlib inline
    import gymnasium as gym, torch
    if True:
        !touch ran
    weight = torch.zeros(1, requires_grad=True)
    def train(name, action):
        env = gym.make(name)
        env.reset()
        env.step(action)
        torch.optim.SGD([weight]).step()
        return [1]
    """,
    "%%bash\nexit 1",
    "%%time\nreturns = train('CartPole-v1', 1)",
    "print(returns)",
    "%time train('Pendulum-v1', [-1.0])",
)


@pytest.mark.parametrize(("env", "actions"), [(None, [1.0]), ("Pendulum-v0", [-0.5])])
def test_notebook_runs_on_selected_env(script, env, actions):
    _, trace = detect_and_run(write_notebook(script, *TWO_ENV_CELLS), env_id=env)
    assert trace.actions == actions
    line, cell = trace.episodes[0].site.step_stack
    assert line == "策略 1.ipynb, cell 2, line 10"
    assert cell == ("策略 1.ipynb, cell 6, line 1" if env else "策略 1.ipynb, cell 4, line 2")


@pytest.mark.usefixtures("without_checks")
def test_other_notebook_envs_are_reported(script):
    path = write_notebook(script, *TWO_ENV_CELLS)
    warnings = " ".join(check_script(path, checks_only=True, jobs=1).remarks)
    assert "To run them on Pendulum-v1, pass --env" in warnings
    with pytest.raises(
        InputError, match=r"creates --env Acrobot-v1\. It creates CartPole-v1, Pend"
    ):
        check_script(path, env="Acrobot-v1", jobs=1)


def test_notebook_errors_name_cell_or_invalid_file(script):
    with pytest.raises(InputError, match=r'cell 3", line 2(.|\n)*1 / 0'):
        check_script(write_notebook(script, "x = 1", "\n1 / 0"), jobs=1)
    for source in ("print(1)", json.dumps({"cells": 1})):
        with pytest.raises(InputError, match="is not a notebook"):
            check_script(script(source, "broken.ipynb"), jobs=1)
