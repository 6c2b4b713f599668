"""Finds or makes a Python that has a framework."""

from __future__ import annotations

import sys

from processes import Failure, run
from server import Server

# Code that fails without a CUDA build of the framework, and what pip installs for it.
# These are the CUDA 12 builds, which suit more drivers and cards than those for CUDA 13.
KNOWN = {
    "driver": ("import ctypes", ""),
    "torch": ("import torch; assert torch.version.cuda, 'CPU build'", "torch<2.11"),
    "jax": ("import jax, jax_plugins", "jax[cuda12]"),
    "cupy": ("import cupy", "cupy-cuda12x[ctk]"),
}


def python_with(framework: str, server: Server, install: bool) -> str:
    probe, requirement = KNOWN[framework]
    attempt = run([sys.executable, "-c", probe], server.env, 300)
    if attempt.status() == 0:
        return sys.executable
    if not install or not requirement:
        raise Failure(f"{framework} is missing; try --install\n{attempt.tail(1)}")

    # One venv each, since the frameworks pin different versions of NVIDIA's libraries.
    venv = server.folder / f"venv-{framework}"
    python = str(venv / "bin/python")
    print(f"Installing {requirement}", file=sys.stderr, flush=True)
    for command in (
        [sys.executable, "-m", "venv", str(venv)],
        [python, "-m", "pip", "install", "--quiet", "--no-cache-dir", requirement],
        [python, "-c", probe],
    ):
        step = run(command, {**server.env, "TMPDIR": str(server.folder)}, 1800)
        if step.status() != 0:
            raise Failure(f"could not install {requirement}\n{step.tail()}")
    return python
