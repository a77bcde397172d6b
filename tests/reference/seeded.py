"""Random numbers drawn from SHAKE-128, because NumPy's streams may change between its versions."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray


def integers(seed: str, count: int) -> NDArray[np.int64]:
    """Uniform in 0..65535."""
    stream = hashlib.shake_128(seed.encode()).digest(2 * count)
    return np.frombuffer(stream, "<u2").astype(np.int64)


def bell(seed: str, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Mean 0 and variance 1. A sum of three uniforms needs no libm, so it is the same anywhere."""
    sums = integers(seed, 3 * math.prod(shape)).reshape(3, *shape).sum(axis=0)
    return np.asarray(sums / 32768 - 3)
