"""Tries three allocators through cuda-bindings: bindings.py MIB...

Prints "total MIB", then "linear|async|virtual MIB CODE". It frees after each try.
"""

import sys

from cuda.bindings import driver as cuda

MIB = 1 << 20


def must(result):
    code, *values = result
    if code:
        sys.exit(f"CUDA failed with {int(code)}")
    return values[-1] if values else None


def linear(size):
    code, address = cuda.cuMemAlloc(size)
    if not code:
        must(cuda.cuMemFree(address))
    return code


def ordered(size):
    code, address = cuda.cuMemAllocAsync(size, 0)
    if not code:
        must(cuda.cuMemFreeAsync(address, 0))
        must(cuda.cuStreamSynchronize(0))
    return code


def virtual(size):
    properties = cuda.CUmemAllocationProp()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    minimum = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    granule = must(cuda.cuMemGetAllocationGranularity(properties, minimum))
    code, handle = cuda.cuMemCreate(size + -size % granule, properties, 0)
    if not code:
        must(cuda.cuMemRelease(handle))
    return code


must(cuda.cuInit(0))
context = must(cuda.cuDevicePrimaryCtxRetain(must(cuda.cuDeviceGet(0))))
must(cuda.cuCtxSetCurrent(context))
print("total", must(cuda.cuMemGetInfo()) // MIB, flush=True)
for mib in map(int, sys.argv[1:]):
    for name, attempt in ("linear", linear), ("async", ordered), ("virtual", virtual):
        print(name, mib, int(attempt(mib * MIB)), flush=True)
