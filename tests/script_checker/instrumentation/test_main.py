import pytest

from mountaincar_ppo.script_checker.runner import ScriptError
from tests.script_checker.helpers import MAKE_ENV, run_script


@pytest.mark.parametrize(
    ("name", "import_statement", "has_init"),
    [
        ("agent/__main__.py", "from .config import ACTION", True),
        ("agent/__main__.py", "from agent.config import ACTION", True),
        ("agent/__main__.py", "from config import ACTION", True),
        ("agent/ppo/train.py", "from ..config import ACTION", False),
    ],
)
def test_package_member_runs_as_module(script, name, import_statement, has_init):
    script("ACTION = 0.25", "agent/config.py")
    if has_init:
        script("", "agent/__init__.py")
    source = f"{import_statement}\n{MAKE_ENV}if __name__ == '__main__': env.step([ACTION])"
    assert run_script(script(source, name)).actions == [0.25]


def test_package_error_includes_traceback(script):
    script("1 / 0", "agent/config.py")
    with pytest.raises(ScriptError, match=r'(?s)__main__.py", line 1.*config.py", line 1'):
        run_script(script("from . import config", "agent/__main__.py"))
