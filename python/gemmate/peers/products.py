"""NumPy's matrix product."""

import time

import numpy as np

_SAMPLE_S = 0.002
_BUDGET_S = 0.5
_SLOWEST_S = 4


class Products:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def version(self) -> str:
        return np.__version__

    def time(self, shape: list[int], layout: str, dtype: str, samples: int) -> list[float]:
        corner = [min(size, 512) for size in shape]
        if corner != shape:
            corner_s = min(self.time(corner, layout, dtype, 2))
            if corner_s * np.prod(np.divide(shape, corner)) > _SLOWEST_S:
                raise TimeoutError(f"one product would take over {_SLOWEST_S} s")
        m, n, k = shape
        a, b = (
            self._random.standard_normal(sizes, np.dtype(dtype))
            if letter == "n"
            else self._random.standard_normal(sizes[::-1], np.dtype(dtype)).T
            for sizes, letter in zip(((m, k), (k, n)), layout, strict=True)
        )
        c = np.full((m, n), np.nan, dtype)

        def seconds_for(repeats: int) -> float:
            start = time.perf_counter()
            for _ in range(repeats):
                np.matmul(a, b, out=c)
            return (time.perf_counter() - start) / repeats

        first_s = seconds_for(1)
        rows, cols = slice(None, None, 1 + m // 16), slice(None, None, 1 + n // 16)
        left, right = a[rows].astype(np.float64), b[:, cols].astype(np.float64)
        bound = (k + 1) * np.finfo(dtype).eps * (abs(left) @ abs(right))
        if not (abs(c[rows, cols] - left @ right) <= bound).all():
            raise ValueError("its product is wrong")
        repeats = 1 if first_s > 10 * _SAMPLE_S else 1 + int(_SAMPLE_S / seconds_for(4))
        count = max(1, min(samples, int(_BUDGET_S / first_s)))
        return [seconds_for(repeats) for _ in range(count)]
