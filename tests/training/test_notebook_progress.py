from types import SimpleNamespace

import IPython
import pytest
from IPython import display

from mountaincar_ppo import train
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training import api
from mountaincar_ppo.training.notebook_progress import NotebookProgress
from tests.helpers import SMALL_SETTINGS, train_in_process


@pytest.fixture
def outputs(monkeypatch):
    """The MIME bundles that IPython would send to the notebook."""
    bundles = []
    for name in ("display", "update"):
        monkeypatch.setattr(display.DisplayHandle, name, lambda _, data, raw: bundles.append(data))
    return bundles


@pytest.mark.parametrize(
    ("shell", "expected"),
    [(None, False), (SimpleNamespace(), False), (SimpleNamespace(kernel=1), True)],
)
def test_train_shows_progress_only_in_kernel(tmp_path, monkeypatch, outputs, shell, expected):
    def execute_plan(_plan, progress):
        progress.report_status("done")
        return api.TrainingResult([])

    monkeypatch.setattr(IPython, "get_ipython", lambda: shell)
    monkeypatch.setattr(api, "execute_plan", execute_plan)
    train("inhouse", log_folder=tmp_path)
    assert any(bundle["text/plain"] == "done" for bundle in outputs) == expected


def test_progress_shows_steps_and_escapes_names(tmp_path, outputs):
    run = train_in_process(tmp_path, n_timesteps=128, **SMALL_SETTINGS)
    progress = NotebookProgress()
    progress.report_status("<script> failed")
    progress.on_poll([Run(run.path.rename(tmp_path / "a&b"))])
    html = outputs[-1]["text/html"]
    assert '<progress value="128" max="128">' in html
    assert "&lt;script&gt; failed" in html
    assert "a&amp;b" in html
