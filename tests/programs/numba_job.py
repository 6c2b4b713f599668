"""Holds a numba-cuda array of each size: numba_job.py MIB...

Prints "ok MIB" for each. Running out of memory kills it, as it would a real job.
"""

import sys

from numba import cuda

arrays = []
for mib in map(int, sys.argv[1:]):
    arrays.append(cuda.device_array(mib << 20, dtype="uint8"))
    print("ok", mib, flush=True)
