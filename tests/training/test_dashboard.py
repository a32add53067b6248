import json
import re
import signal
import subprocess
from types import SimpleNamespace
from urllib.parse import parse_qs, urlencode, urlsplit
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

from mountaincar_ppo import resume
from mountaincar_ppo.training import api, dashboard
from tests.helpers import (
    SMALL_SETTINGS,
    create_config,
    get_command_line,
    has_exited,
    to_hyperparams_args,
    train_in_process,
    wait_until,
)


def fetch_bytes(url, route, **parameters):
    address = urlsplit(url).netloc
    assert address.startswith("127.0.0.1:")
    opener = build_opener(ProxyHandler({}))
    with opener.open(f"http://{address}/data/{route}?{urlencode(parameters)}") as response:
        return response.read()


def fetch_json(url, route, **parameters):
    return json.loads(fetch_bytes(url, f"plugin/{route}", **parameters))


def assert_dashboard_contents(url):
    wait_until(lambda: len(fetch_json(url, "scalars/tags")) == 3)
    first, second, median = sorted(fetch_json(url, "scalars/tags"))
    wait_until(lambda: "policy/episode" in fetch_json(url, "images/tags").get(first, ()))
    wait_until(lambda: "final/score" in fetch_json(url, "scalars/tags")[second])
    wait_until(lambda: "episode-return/q75" in fetch_json(url, "scalars/tags")[median])

    query = parse_qs(urlsplit(url).query)
    tags = fetch_json(url, "scalars/tags")
    pinned_tags = {card["tag"] for card in json.loads(query["pinnedCards"][0])}
    assert pinned_tags <= {*tags[first], *tags[median]}
    pattern = query["runColorGroup"][0].removeprefix("regex:")
    assert {re.search(pattern, name)[1] for name in tags} == {"inhouse"}

    for tag, signature in {"policy/episode": b"GIF", "policy/value_heatmap": b"\x89PNG"}.items():
        image = fetch_json(url, "images/images", run=first, tag=tag)[-1]
        parameters = {key: value for key, (value,) in parse_qs(image["query"]).items()}
        content = fetch_bytes(url, "plugin/images/individualImage", **parameters)
        assert content.startswith(signature)
    assert "policy/episode" not in fetch_json(url, "images/tags")[second]
    histograms = fetch_json(url, "histograms/histograms", run=first, tag="rollout/advantages")
    assert [step for _, step, _ in histograms] == [64, 128]

    (chart,) = (
        chart
        for category in fetch_json(url, "custom_scalars/layout")["category"]
        for chart in category["chart"]
        if "margin" in chart
    )
    assert set(chart["margin"]["series"][0].values()) == set(tags[median])

    experiment = fetch_json(url, "hparams/experiment", request="{}")
    assert experiment["metricInfos"][0]["name"]["tag"] == "episode-return/final"
    assert [info["name"] for info in experiment["hparamInfos"] if info.get("differs")] == ["seed"]


def test_train_serves_dashboard_on_loopback_until_interrupted(tmp_path):
    arguments = ["--algo", "inhouse", "--seed", "0-1", "-n", 128, "--final-eval-episodes", 1]
    arguments += ["--jobs", 1, "--tensorboard", *to_hyperparams_args(SMALL_SETTINGS)]
    command = get_command_line("train", *arguments)
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stdout if "http" in line).split()[-1]
            next(line for line in process.stdout if "Ctrl-C" in line)
            descendants = psutil.Process(process.pid).children(recursive=True)
            listening_addresses = [
                connection.laddr
                for child in descendants
                for connection in child.net_connections()
                if connection.status == psutil.CONN_LISTEN
            ]
            assert ("127.0.0.1", urlsplit(url).port) in listening_addresses
            assert {address.ip for address in listening_addresses} == {"127.0.0.1"}
            assert_dashboard_contents(url)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    wait_until(lambda: all(map(has_exited, descendants)), timeout=10)


def test_resume_reuses_server_of_its_directory(tmp_path, monkeypatch, capsys):
    train_in_process(tmp_path, n_timesteps=64, **SMALL_SETTINGS)
    urls = iter(["first", "second"])
    monkeypatch.setattr(dashboard, "_dashboards", {})
    monkeypatch.setattr(
        dashboard, "Dashboard", lambda _: SimpleNamespace(url=next(urls), is_running=True)
    )
    resume(tmp_path)
    resume(tmp_path, tensorboard=True)
    resume(tmp_path, tensorboard=True)
    assert capsys.readouterr().out == 2 * "TensorBoard: first\n"


@pytest.mark.parametrize(
    ("options", "expected_indices"),
    [
        ([{"seed": 4}, {"seed": 3}, {"algo": "ppo", "seed": 3}], {1, 2}),
        ([{"preset": "default"}, {"preset": "tuned"}], {0, 1}),
        ([{"gamma": 0.9}, {"gamma": 0.8}], set()),
    ],
)
def test_lowest_seed_is_animated_except_in_sweep(options, expected_indices):
    runs = [
        type("FakeRun", (), {"index": index, "config": create_config(**keywords)})
        for index, keywords in enumerate(options)
    ]
    assert {run.index for run in api.select_animated_runs(runs)} == expected_indices
