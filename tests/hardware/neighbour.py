"""`neighbour.py REPORT` allocates, fills and frees a block until its stdin is closed."""

from __future__ import annotations

import itertools
import select
import sys
from pathlib import Path

import reports
from libcuda import Driver

BLOCK = 128 << 20


def main(path: Path) -> None:
    cuda = Driver()
    # The stand-in keeps books only.
    computes = "Simulated" not in cuda.model()
    for rounds in itertools.count(1):
        address = cuda.allocate(BLOCK)
        if computes and cuda.fill_and_read(address, BLOCK, rounds) != rounds:
            sys.exit("the block does not hold what was written to it")
        reports.write(path, {"rounds": rounds})
        told_to_stop = select.select([sys.stdin], [], [], 0.1)[0]
        cuda.free(address)
        if told_to_stop:
            return


if __name__ == "__main__":
    main(Path(sys.argv[1]))
