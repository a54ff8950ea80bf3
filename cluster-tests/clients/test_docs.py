"""Runs the README, the tutorial and the recipes on `raftlog dev`, each in an empty folder.

Blocks of `sh` and `python` run in order, in one shell. A `text` block is the output of the block before it.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from conftest import RAFTLOG, running, wait_until

ROOT = Path(__file__).parents[2]
RECIPES = dict(
    section.split("\n", 1) for section in (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:]
)
SEPARATOR = "-- the next block --"


@pytest.fixture
def leader_pid(tmp_path):
    with subprocess.Popen([RAFTLOG, "dev"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as dev:
        try:
            yield next(line.split()[2] for line in dev.stdout if line.startswith("  kill -9"))
        finally:
            dev.terminate()


def follow(page, folder, **variables):
    script, expected = ["set -eo pipefail"], []
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```$", page, re.DOTALL | re.MULTILINE):
        if language == "text":
            expected[-1] = code
        elif language in ("sh", "python"):
            script += [code if language == "sh" else f"python - <<'END'\n{code}END", f"echo {SEPARATOR}"]
            expected.append(None)
    path = f"{Path(RAFTLOG).parent}:{os.environ['PATH']}"
    with subprocess.Popen(
        ["bash", "-c", "\n".join(script)],
        cwd=folder,
        env=os.environ | {"PATH": path} | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            printed = shell.communicate(timeout=80)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0, printed
    outputs = printed.split(SEPARATOR + "\n")[:-1]
    compared = [(output, text) for output, text in zip(outputs, expected, strict=True) if text]
    assert compared
    for output, text in compared:
        assert output == text


def test_the_readme(leader_pid, tmp_path):
    follow((ROOT / "README.md").read_text().replace("PID_OF_THE_LEADER", leader_pid), tmp_path)


def test_the_tutorial_and_then_each_recipe_on_the_same_cluster(cluster, leader_pid, tmp_path):
    """Another cluster's Kafka port stands in for the Kafka that is moved from."""
    cluster.run("topic", "create", "payments", "--partitions", "3")
    payments = "".join(f'{{"id": {number}}}\n' for number in range(100))
    cluster.run("append", "payments", "--key-field", "id", "--header", "shop=7", text=payments)
    tutorial = (ROOT / "docs/tutorial.md").read_text().replace("PID_OF_THE_LEADER", leader_pid)
    for title, page in ({"tutorial": tutorial} | RECIPES).items():
        (tmp_path / title).mkdir()
        follow(page, tmp_path / title, OLD_KAFKA=cluster.servers, DATA=str(tmp_path / "raftlog-dev"))

    def parts(*endpoints):
        lines = cluster.run("read", "payments", "--format", "records", *endpoints).splitlines()
        return [(it["partition"], it["key"], it["value"], it["headers"][0]) for it in map(json.loads, lines)]

    assert parts("--endpoints", "127.0.0.1:7400,127.0.0.1:7401") == parts()


def test_an_event_sourced_account_outlives_the_nodes_retention(monkeypatch, tmp_path):
    monkeypatch.setenv("RAFTLOG_RETENTION_MAX_AGE", "1s")
    with contextlib.contextmanager(running)(tmp_path, is_secured=False) as cluster:
        recipe = RECIPES["Event sourcing with a conditional append"]
        follow(recipe, tmp_path, RAFTLOG_ENDPOINTS=cluster.addresses(17400))
        cluster.run("append", "younger", text="x\n")
        wait_until(lambda: cluster.run("read", "younger") == "")
        assert cluster.run("read", "account.ann").split() == ["100", "-30", "-30", "-30"]
