"""Generates the messages in `raftlog.v1` from the repository's .proto files, when a wheel is built."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.config import BuilderConfig
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GenerateMessages(BuildHookInterface[BuilderConfig]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        protos, source = Path(self.root).parent / "proto", Path(self.root) / "src"
        options = [f"--proto_path={protos}", f"--python_out={source}", f"--pyi_out={source}"]
        files = sorted(protos.glob("raftlog/v1/*.proto"))
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, *files], check=True)
        (source / "raftlog/v1/__init__.py").touch()
