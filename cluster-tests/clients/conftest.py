"""Three real nodes for each test. RAFTLOG names the binary."""

import json
import os
import random
import subprocess
import sys
import time

import pytest

RAFTLOG = os.environ["RAFTLOG"]


class Cluster:
    def __init__(self, root, is_secured):
        self.host = f"127.{random.randrange(2, 255)}.{random.randrange(256)}.1"
        self.ca = root / "ca.pem"
        self.environment = os.environ | {"RAFTLOG_ENDPOINTS": self.addresses(17400)}
        self.servers = self.addresses(17700)
        self.nodes = {}
        self.programs = []
        names = ["n1", "n2", "n3"]
        if is_secured:
            self.run("certs", "--out", root, *(f"{name}={self.host}" for name in names))
            self.token = (root / "admin.token").read_text().strip()
            self.environment |= {"RAFTLOG_CA": str(self.ca), "RAFTLOG_TOKEN": self.token}
        founders = ",".join(f"{name}={self.host}:{17500 + at}" for at, name in enumerate(names))
        for at, name in enumerate(names):
            settings = {"name": name, "data_dir": root / name, "cluster": founders}
            settings["storage.segment_size"] = "16MiB"
            for key, port in {
                "": 17400,
                "peer_": 17500,
                "http_": 17600,
                "kafka_": 17700,
                "rocketmq_": 17800,
            }.items():
                settings[f"{key}listen"] = f"{self.host}:{port + at}"
            if is_secured:
                settings |= {"tls.ca": self.ca, "auth.tokens": root / "tokens.toml"}
                settings |= {"tls.cert": root / f"{name}.pem", "tls.key": root / f"{name}.key"}
            flags = [f"--set={key}={value}" for key, value in settings.items()]
            command = [RAFTLOG, "serve", "--until-stdin-closes", *flags]
            self.nodes[name] = subprocess.Popen(command, stdin=subprocess.PIPE)

    def addresses(self, first_port):
        return ",".join(f"{self.host}:{first_port + at}" for at in range(3))

    def run(self, *words, text=""):
        command = [RAFTLOG, *words]
        done = subprocess.run(command, env=self.environment, input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start_program(self, program, **variables):
        """A Python program that finds this cluster. Its three streams are pipes of text."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(
            ["env", "--default-signal=INT", sys.executable, "-c", program],
            env=self.environment | variables,
            text=True,
            **pipes,
        )
        self.programs.append(process)
        return process

    def run_program(self, program, **variables):
        """Returns its exit status, its output and its errors."""
        process = self.start_program(program, **variables)
        output, errors = process.communicate()
        return process.returncode, output, errors

    def json(self, *words):
        return json.loads(self.run(*words, "--json"))

    def kill_the_leader(self):
        self.nodes[self.json("status")["leader"]].kill()


def wait_until(condition):
    """The test's own timeout bounds a failure."""
    while not condition():
        time.sleep(0.02)


def running(root, is_secured):
    cluster = Cluster(root, is_secured)
    try:
        cluster.run("topic", "create", "t", "--partitions", "4")
        yield cluster
    finally:
        for process in [*cluster.programs, *cluster.nodes.values()]:
            process.kill()
            process.wait()


@pytest.fixture
def cluster(tmp_path):
    yield from running(tmp_path, is_secured=False)


@pytest.fixture
def secured(tmp_path):
    yield from running(tmp_path, is_secured=True)
