"""Generates `gpulease.v1` from the protocol files when a wheel is built."""

import re
import shutil
import subprocess
import sys
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Stubs(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        # A source archive has its own copy.
        protos = root / "proto" if (root / "proto").is_dir() else root.parent / "proto"
        stubs = root / "src/gpulease/v1"
        shutil.rmtree(stubs, ignore_errors=True)

        outputs = [f"--{kind}_out={root / 'src'}" for kind in ("python", "grpc_python")]
        outputs += [f"--{kind}_out=quiet:{root / 'src'}" for kind in ("mypy", "mypy_grpc")]
        files = sorted(str(file.relative_to(protos)) for file in protos.glob("gpulease/v1/*.proto"))
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, *files], cwd=protos, check=True)
        (stubs / "__init__.py").write_text('"""The messages and stubs of the gRPC API."""\n')

        protobuf = re.findall(r"Protobuf Python Version: (\S+)", (stubs / "lease_pb2.py").read_text())[0]
        build_data["dependencies"] += [f"grpcio>={installed_version('grpcio-tools')}", f"protobuf>={protobuf}"]
