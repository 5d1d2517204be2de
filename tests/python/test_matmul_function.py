import signal
import sys

import numpy as np
import pytest

import gemmate
from random_batches import NumPy, check_random_batches

TOLERANCE = {np.float64: 1e-14, np.float32: 1e-6, np.float16: 1e-3}


def normal(rows, cols, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, rows, cols]).standard_normal((rows, cols)).astype(dtype)


def error(c, exact):
    return np.linalg.norm(c - exact) / np.linalg.norm(exact)


LAYOUTS = {
    "rows": lambda x: x,
    "columns": np.asfortranarray,
    "every other": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
    "field of a record": lambda x: np.rec.fromarrays([x, x > 0]).view(np.ndarray)["f0"],
    "unaligned": lambda x: np.frombuffer(b"?" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
}


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(dtype, layout):
    a, b = LAYOUTS[layout](normal(37, 53, dtype)), LAYOUTS[layout](normal(53, 29, dtype))
    c = gemmate.matmul(a, b)
    assert c.dtype == dtype
    assert error(c, a.astype(np.float64) @ b) < TOLERANCE[dtype]


@pytest.mark.parametrize(("kernel", "cases"), [("auto", 2000), ("naive", 200)])
def test_batches_and_vectors_follow_numpy(kernel, cases):
    check_random_batches(NumPy(), cases, kernel=kernel)


def test_two_vectors_give_a_scalar():
    for a in (np.array([1.0, 2.0]), [1.0, 2.0]):
        c = gemmate.matmul(a, np.array([3.0, 4.0]))
        assert (type(c), c) == (np.float64, 11)


@pytest.mark.parametrize("shape", [(3, 3), (20, 20)])
def test_a_batch_keeps_infinities_and_nans_to_their_products(shape):
    a, b = np.ones((2, 4, *shape))
    a[1, 0, 0], b[2, 0, 0] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(gemmate.matmul(a, b), a @ b)
    assert (gemmate.matmul(a, b, alpha=0) == 0).all()


def test_an_empty_batch_takes_no_time():
    assert gemmate.matmul(np.ones((2**40, 0, 3)), np.ones((3, 2))).shape == (2**40, 0, 2)


def test_alpha_beta_and_out():
    a, b, whole = normal(9, 5), normal(5, 7), normal(9, 14)
    before, out = whole.copy(), whole[:, ::2]
    assert gemmate.matmul(a, b, out=out, alpha=2, beta=-0.5) is out
    assert error(out, 2 * a @ b - 0.5 * before[:, ::2]) < 1e-6
    assert (whole[:, 1::2] == before[:, 1::2]).all()
    assert error(gemmate.matmul(a, b, out=np.full((9, 7), np.nan)), a @ b) < 1e-6


def test_out_may_be_an_operand():
    a = normal(600, 600)
    exact = a.astype(np.float64) @ a.T
    assert error(gemmate.matmul(a, a.T, out=a), exact) < 1e-6


def test_types_and_precisions():
    a, b = normal(20, 30), normal(30, 10, np.float64)
    assert error(gemmate.matmul(a, b), a @ b) < 1e-14
    assert 1e-9 < error(gemmate.matmul(a, b, precision="f32", kernel="naive"), a @ b) < 1e-6
    assert gemmate.matmul([[1.0, 2.0]], [[3.0], [4.0]]).tolist() == [[11]]
    assert gemmate.matmul(np.ones((2, 0)), np.ones((0, 1))).tolist() == [[0], [0]]


def test_dlpack_arrays_are_written_in_place():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    a, b, c = normal(4, 5), normal(5, 3), normal(4, 3)
    gemmate.matmul(Foreign(a), Foreign(b), out=Foreign(c))
    assert error(c, a @ b) < 1e-6


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"a": 2.0}, "at least one dimension"),
        ({"b": np.array(2.0)}, "at least one dimension"),
        ({"b": np.ones(2)}, "a is 3, but the length of b is 2"),
        ({"a": np.ones((4, 2, 3)), "b": np.ones((1, 5, 3, 2))}, r"batches \(4,\) and \(1, 5\)"),
        ({"a": np.ones((0, 2, 3)), "b": np.ones((2, 3, 2))}, "broadcast"),
        ({"a": np.ones((4, 2, 3)), "out": np.ones((2, 2))}, r"has shape \(4, 2, 2\)"),
        ({"b": np.ones(3), "out": np.ones((2, 1))}, r"has shape \(2,\)"),
        ({"a": np.ones((2, 3), int), "b": np.ones((3, 2), int)}, "int64"),
        ({"a": np.ones((2, 4))}, r"\(2, 4\) and \(3, 2\)"),
        ({"a": np.ones((2, 3), int)}, "int64"),
        ({"a": np.ones((2, 3), complex)}, "complex"),
        ({"out": np.ones((3, 3))}, r"out has shape \(3, 3\)"),
        ({"out": [[0.0, 0.0], [0.0, 0.0]]}, "writable"),
        ({"out": np.broadcast_to(0.0, (2, 2))}, "writable"),
        ({"beta": 1}, "beta"),
        ({"precision": "f8"}, "f8"),
        ({"kernel": "bogus"}, "bogus"),
        ({"device": "cuda:99"}, "cuda:99"),
    ],
)
def test_bad_arguments(change, words):
    with pytest.raises(gemmate.InputError, match=words):
        gemmate.matmul(**{"a": np.ones((2, 3)), "b": np.ones((3, 2)), **change})


def test_on_the_gpu(cuda):
    a, b = normal(130, 259), normal(259, 67)
    assert error(gemmate.matmul(a, b, device="cuda"), a.astype(np.float64) @ b) < 1e-6


def test_batches_go_through_the_gpu(cuda):
    check_random_batches(NumPy(), 100, device="cuda")


def test_masked_elements_are_refused():
    a = np.ma.masked_greater(np.arange(4.0).reshape(2, 2), 2)
    with pytest.raises(gemmate.InputError, match="b has masked elements"):
        gemmate.matmul(np.eye(2), a)
    assert gemmate.matmul(a[:1], np.eye(2)).tolist() == [[0, 1]]


def test_batches_of_cupy_arrays(cuda):
    cupy = pytest.importorskip("cupy")

    class CuPy(NumPy):
        def buffer(self, values, dtype):
            return cupy.asarray(values.astype(dtype))

        def view(self, buffer, place):
            strides = [buffer.itemsize * stride for stride in place.strides]
            start = buffer.data + buffer.itemsize * place.offset
            return cupy.ndarray(place.shape, buffer.dtype, start, strides)

        def values(self, array):
            return array.get().astype(np.float64)

    check_random_batches(CuPy(), 300)


def test_cupy_arrays_stay_on_the_gpu_in_stream_order(cuda):
    cupy = pytest.importorskip("cupy")
    spin = cupy.RawKernel(
        'extern "C" __global__ void spin() { for (auto t = clock64(); clock64() < t + 2e8;); }',
        "spin",
    )
    a, b = normal(130, 259), normal(67, 518, np.float64)
    exact = a[::-1] @ b[:, ::-2].T
    for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
        for warm in (False, True):  # loading a kernel, and filling the pool, may wait
            with stream:
                left, right = cupy.asarray(-a), cupy.asarray(b)
                spin((1,), (1,), ())
                c = gemmate.matmul((-left)[::-1], right[:, ::-2].T)
                cupy.full_like(left, np.nan)
                assert not (warm and stream.done)
                assert isinstance(c, cupy.ndarray)
                assert error(c.get(), exact) < 1e-14
                del left, right, c


@pytest.mark.parametrize(
    ("kernel", "shape"), [("auto", (4000,)), ("naive", (4000,)), ("auto", (3000, 64))]
)
def test_ctrl_c_interrupts_a_long_product(kernel, shape):
    def interrupt(*_):
        raise KeyboardInterrupt

    # Minutes of work, with no memory behind it.
    a = np.broadcast_to(np.float32(1), (*shape, 2**20))
    if len(shape) > 1:  # or the batch would become one product
        a = np.broadcast_to(np.ones((shape[0], 1, 1), np.float32), a.shape)
    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    with pytest.raises(KeyboardInterrupt):
        gemmate.matmul(a, a.swapaxes(-1, -2), kernel=kernel)
    signal.signal(signal.SIGALRM, before)
    assert gemmate.matmul(np.ones(3), np.ones(3)) == 3


def test_results_own_their_memory_and_nothing_leaks():
    a = normal(3, 3)
    c = gemmate.matmul(a, a)
    assert c.flags.owndata and c.flags.c_contiguous and c.flags.writeable
    before = [sys.getrefcount(each) for each in (a, c, a.dtype)]
    for _ in range(100):
        gemmate.matmul(a, a, out=c)
        gemmate.matmul(a, a)
    assert [sys.getrefcount(each) for each in (a, c, a.dtype)] == before
