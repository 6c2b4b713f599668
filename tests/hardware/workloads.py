"""`workloads.py NAME REPORT` allocates in steps until it is out of memory, then fails."""

from __future__ import annotations

import os
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

import reports
from libcuda import OUT_OF_MEMORY, Driver, DriverError

STEP_MIB = 64
STEP = STEP_MIB << 20
# With no guard, the job gives up this far past its budget and does not fill the card.
OVERSHOOT_MIB = 256
# gpulease reads the cards once a second.
HOLD_SECONDS = 3


@dataclass
class Workload:
    version: str
    # The card's size in bytes, by each way of asking.
    sizes: dict[str, int]
    # Takes STEP bytes, which stay allocated as long as its result is kept.
    allocate: Callable[[], object]
    is_out_of_memory: Callable[[Exception], bool]


def driver() -> Workload:
    cuda = Driver()
    return Workload(
        f"CUDA {cuda.version()}",
        {"cuMemGetInfo_v2": cuda.total()},
        lambda: cuda.allocate(STEP),
        lambda error: isinstance(error, DriverError) and error.code == OUT_OF_MEMORY,
    )


def torch_tensors() -> Workload:
    import torch

    def ones(size: int) -> object:
        return torch.ones(size, dtype=torch.uint8, device="cuda")

    # This also loads the kernel, ahead of any capture.
    ones(STEP)
    torch.cuda.synchronize()
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    if "cudaMallocAsync" in settings:
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    if "expandable_segments" in settings:
        assert any(part["is_expandable"] for part in torch.cuda.memory_snapshot())
    return Workload(
        f"PyTorch {torch.__version__}",
        {
            "mem_get_info": torch.cuda.mem_get_info()[1],
            "total_memory": torch.cuda.get_device_properties(0).total_memory,
        },
        lambda: ones(STEP),
        lambda error: isinstance(error, torch.cuda.OutOfMemoryError),
    )


def torch_graphs() -> Workload:
    import torch

    plain = torch_tensors()

    def capture_and_replay() -> object:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            tensor = plain.allocate()
        graph.replay()
        torch.cuda.synchronize()
        return graph, tensor

    def is_out_of_memory(error: Exception) -> bool:
        # A graph that cannot be instantiated raises the CUDA runtime's own error.
        return plain.is_out_of_memory(error) or "error: out of memory" in str(error)

    return Workload(plain.version, plain.sizes, capture_and_replay, is_out_of_memory)


def jax_arrays() -> Workload:
    import jax
    import jax.numpy as jnp

    card = jax.devices("gpu")[0]
    return Workload(
        f"JAX {jax.__version__}",
        {"bytes_limit": card.memory_stats()["bytes_limit"]},
        lambda: jnp.ones(STEP, dtype=jnp.uint8).block_until_ready(),
        lambda error: "RESOURCE_EXHAUSTED" in str(error),
    )


def cupy_arrays() -> Workload:
    import cupy

    def allocate() -> object:
        array = cupy.empty(STEP, dtype=cupy.uint8)
        # Unlike a kernel, this needs no compiler from the CUDA toolkit.
        array.data.memset(1, STEP)
        return array

    return Workload(
        f"CuPy {cupy.__version__}",
        {"memGetInfo": cupy.cuda.runtime.memGetInfo()[1]},
        allocate,
        lambda error: isinstance(error, cupy.cuda.memory.OutOfMemoryError),
    )


def main(name: str, path: Path) -> int:
    report: dict[str, Any] = {"pid": os.getpid()}
    reports.write(path, report)
    workload: Workload = globals()[name]()
    report["version"] = workload.version
    report["sizes_mib"] = {way: size >> 20 for way, size in workload.sizes.items()}
    reports.write(path, report)

    held = []
    most_mib = int(os.environ["GPULEASE_MEM_MIB"]) + OVERSHOOT_MIB
    try:
        for _ in range(most_mib // STEP_MIB):
            held.append(workload.allocate())
        print(f"{len(held) * STEP_MIB} MiB allocated, none refused", file=sys.stderr)
    except Exception as error:
        traceback.print_exc()
        report["out_of_memory"] = workload.is_out_of_memory(error)
        reports.write(path, report)
    time.sleep(HOLD_SECONDS)
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
