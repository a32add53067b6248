"""Outputs are validated first, replace only their own kind of file, and are written atomically."""

import errno
from pathlib import Path

import gymnasium as gym
import pytest

from mountaincar_ppo import InputError, evaluate
from tests.helpers import get_nonconforming_env_id, read_csv_rows, read_directory_tree


@pytest.fixture
def run_directory(copy_run, tmp_path, monkeypatch):
    """A run at ./run, in a working directory with files whose suffixes are misleading."""
    monkeypatch.chdir(tmp_path)
    copy_run("ppo").rename("run")
    for name in ("notes.gif", "data.csv", "policy.onnx", "file"):
        Path(name).write_text("step,value\n")
    Path("curves.png").write_bytes(b"\x89PNG\r\n")
    Path("directory.gif").mkdir()
    Path("link.gif").symlink_to("run/model.zip")
    Path("run/updates.csv").unlink()
    return Path("run")


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"gif": "run/model.zip"}, r"ends in \.gif"),
        ({"gif": "notes.gif"}, "another kind of file"),
        ({"gif": "link.gif"}, "another kind of file"),
        ({"gif": "directory.gif"}, "another kind of file"),
        ({"gif": "file/new/car.gif"}, "file is not a writable directory"),
        ({"gif": "x" * 300 + ".gif"}, "cannot write"),
        ({"trace": "episode.png"}, r"ends in \.csv"),
        ({"trace": "data.csv"}, "another kind of file"),
        ({"trace": "curves.csv"}, r"curves\.png already exists"),
        ({"trace": "run/episodes.csv"}, "reserved for the run"),
        ({"trace": "run/updates.csv"}, "reserved for the run"),
        ({"export_sb3": "run"}, "reserved for the run"),
        ({"export_sb3": "model.zip"}, "takes a directory"),
        ({"export_sb3": "file"}, "file is not a writable directory"),
        ({"export_onnx": "run/checkpoint.npz"}, r"ends in \.onnx"),
        ({"export_onnx": "policy.onnx"}, "already exists"),
        ({"export_sb3": "new", "gif": "notes.gif"}, "another kind of file"),
        ({"export_sb3": "new.onnx", "export_onnx": "new.onnx"}, "conflicts with"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_output_is_rejected_before_any_work(run_directory, monkeypatch, outputs, message):
    files_before = read_directory_tree(Path())
    monkeypatch.setattr(gym, "make", lambda *_, **__: pytest.fail("an environment was created"))
    with pytest.raises(InputError, match=message):
        evaluate(run_directory, **outputs)
    assert read_directory_tree(Path()) == files_before


def test_missing_render_mode_is_rejected_before_evaluation(tmp_path):
    def fail_on_call(_observation):
        pytest.fail("the policy was evaluated")

    with pytest.raises(InputError, match="has no render mode 'rgb_array'"):
        evaluate(
            policy=fail_on_call,
            env=get_nonconforming_env_id("SliderEnv"),
            gif=tmp_path / "a.gif",
            log_folder=tmp_path,
        )


def test_gif_and_trace_replace_earlier_outputs(run_directory):
    outputs = []
    for length in (2, 3):
        hyperparams = {"max_episode_steps": length}
        evaluate(run_directory, episodes=1, hyperparams=hyperparams, gif="a.gif", trace="a.csv")
        assert len(read_csv_rows(Path("a.csv"))) == length
        outputs.append({Path(name).read_bytes() for name in ("a.gif", "a.png")})
    assert outputs[0].isdisjoint(outputs[1])


@pytest.mark.parametrize("method", ["write_bytes", "replace"])
def test_failed_export_leaves_no_file(trained_runs, tmp_path, monkeypatch, method):
    original_method, calls = getattr(Path, method), []

    def fail_on_second_call(path, argument):
        calls.append(path)
        if len(calls) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_method(path, argument)

    monkeypatch.setattr(Path, method, fail_on_second_call)
    with pytest.raises(OSError, match="No space left"):
        evaluate(trained_runs["inhouse"], export_sb3=tmp_path / "new/export")
    assert list(tmp_path.iterdir()) == []
