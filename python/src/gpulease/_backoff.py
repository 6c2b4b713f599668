"""The pauses between attempts."""

import random
from collections.abc import Iterator

_FIRST = 0.02
_LONGEST = 1.0
# The module's own generator may be seeded, and a training run's numbers must not depend on a server's restart.
_random = random.SystemRandom()


def pauses() -> Iterator[float]:
    pause = _FIRST
    while True:
        yield pause * _random.uniform(0.5, 1.5)
        pause = min(pause * 2, _LONGEST)
