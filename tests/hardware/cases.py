"""The cases, and what each must show to pass."""

from __future__ import annotations

from dataclasses import dataclass, field

SLACK_MIB = 64
# Frameworks round the card's size.
ROUNDING_MIB = 4
VERDICT = "reaching its own"


@dataclass(frozen=True)
class Case:
    framework: str
    # A function in workloads.py.
    workload: str
    env: dict[str, str] = field(default_factory=dict)
    # The share of the budget that the peak must reach.
    least_share: float = 0.8
    # The shares of the budget that the framework may give as its size.
    size_shares: tuple[float, ...] = (1.0,)
    needs_verdict: bool = True


EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
ASYNC = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
GROWING = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "1.0",
}

ALL = {
    "driver": Case("driver", "driver"),
    "torch": Case("torch", "torch_tensors"),
    "torch-expandable": Case("torch", "torch_tensors", EXPANDABLE),
    "torch-async": Case("torch", "torch_tensors", ASYNC),
    "torch-graphs": Case("torch", "torch_graphs"),
    # Only with this backend does a capture make the driver's allocation nodes.
    "torch-graphs-async": Case("torch", "torch_graphs", ASYNC),
    # JAX takes 75% of the card. Unless it is a version whose pool can then grow, it
    # raises its error without asking the driver, so gpulease has no refusal to explain.
    "jax": Case(
        "jax",
        "jax_arrays",
        least_share=0.7,
        size_shares=(0.75, 1.0),
        needs_verdict=False,
    ),
    "jax-growing": Case("jax", "jax_arrays", GROWING),
    "cupy": Case("cupy", "cupy_arrays"),
}


@dataclass(frozen=True)
class Observation:
    # From the workload.
    version: str | None
    sizes_mib: dict[str, int]
    out_of_memory: bool
    # From NVML. The source is "process", or "card" for the rise in the card's use.
    peak_mib: int
    source: str
    # From the wrapper.
    status: int | None
    reason: str | None
    reported_peak_mib: int | None
    output: str
    tail: str
    neighbour_ran_on: bool


def faults(case: Case, seen: Observation, budget: int) -> list[str]:
    """Every way in which the case failed."""
    least = int(budget * case.least_share)
    demands = [
        (seen.out_of_memory, "the job did not get an ordinary out-of-memory error"),
        (
            seen.reason == "exited" and bool(seen.status),
            f"the job should fail by itself (reason {seen.reason}, status {seen.status})",
        ),
        (
            least <= seen.peak_mib <= budget + SLACK_MIB,
            f"NVML's peak of {seen.peak_mib} MiB is not in {least} to {budget + SLACK_MIB}",
        ),
        (bool(seen.sizes_mib), "the job never learned the card's size"),
        (VERDICT in seen.output or not case.needs_verdict, "there was no verdict"),
        (seen.neighbour_ran_on, "the neighbour did not run on"),
    ]
    for name, size in seen.sizes_mib.items():
        error = min(abs(size - budget * share) for share in case.size_shares)
        demands.append((error <= ROUNDING_MIB, f"{name} gave {size} MiB as the size"))
    return [fault for met, fault in demands if not met]
