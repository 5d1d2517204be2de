"""Calls the preloaded cuBLAS entry points, between the stand-ins of cublas_stand_in.cpp."""

import ctypes
import itertools
import os
from ctypes import CDLL, addressof, byref, c_double, c_float, c_int, c_int64, c_void_p

PASSED_ON, EXECUTION_FAILED = 16, 13
F32, F64, F16 = 0, 1, 2
COMPUTE = {F32: 68, F64: 70}
TF32 = 77
STREAM = 0x5000

ours = CDLL(None)
cublas = CDLL("./libcublas.so.13")
plugin = CDLL("./run.so")


def noted(library):
    library.take_note.restype = ctypes.c_char_p
    return [int(word) for word in library.take_note().split()]


def outcome(name, arguments):
    """The offer that was taken, or None after checking that cuBLAS got the call untouched."""
    status = getattr(ours, name)(*map(c_int64, arguments))
    offer, passed = noted(plugin), noted(cublas)
    assert (status, passed) in ((0, []), (PASSED_ON, [13, *arguments])), (name, status, passed)
    return None if passed else offer


SCALARS = {kind: [real(v) for v in (0, 3, 7)] for kind, real in ((F32, c_float), (F64, c_double))}
SIZES = {"ta": 1, "tb": 0, "m": 700, "n": 800, "k": 900, "lda": 901, "ldb": 902, "ldc": 903}
SIZES |= {"a": 0x1000, "b": 0x2000, "c": 0x3000, "sa": 2**33, "sb": 0, "sc": 10**6, "batch": 5}
TYPED = "alpha a lda b ldb beta c ldc"
BATCHED = "alpha a lda sa b ldb sb beta c ldc sc batch"
EX = "alpha a at lda b bt ldb beta c ct ldc"
BATCHED_EX = "alpha a at lda sa b bt ldb sb beta c ct ldc sc batch"
FORMS = {
    "cublasSgemm_v2": (TYPED, [F32]),
    "cublasDgemm_v2": (TYPED, [F64]),
    "cublasSgemmStridedBatched": (BATCHED, [F32]),
    "cublasDgemmStridedBatched": (BATCHED, [F64]),
    "cublasSgemmEx": (EX, [F32]),
    "cublasGemmEx": (f"{EX} compute algo", [F32, F64]),
    "cublasGemmStridedBatchedEx": (f"{BATCHED_EX} compute algo", [F32, F64]),
}


def gemm(name, kind, handle=(0, 0, 0), **changes):
    """`handle` has the pointer mode, the math mode and the number of multiprocessors."""
    state = (c_int64 * 4)(STREAM, *handle)
    _, alpha, beta = map(addressof, SCALARS[kind])
    given = SIZES | {"h": addressof(state), "alpha": alpha, "beta": beta, "algo": -1}
    given |= {"at": kind, "bt": kind, "ct": kind, "compute": COMPUTE[kind]} | changes
    order = f"h ta tb m n k {FORMS[name.removesuffix('_64')][0]}"
    return outcome(name, [given[word] for word in order.split()])


def offer_of(kind, batched, bias=0, **changes):
    given = SIZES | {"alpha": 3, "beta": 7} | changes
    given |= {} if batched else {"sa": 0, "sc": 0, "batch": 1}
    values = (given[word] for word in f"ta tb m n k {BATCHED}".split())
    return [8 if kind == F64 else 4, *values, STREAM, bias]


def check_every_form_is_offered_or_passed_on_untouched():
    for (name, (order, kinds)), suffix in itertools.product(FORMS.items(), ("", "_64")):
        for kind in kinds:
            assert gemm(name + suffix, kind) == offer_of(kind, "batch" in order), name
            assert gemm(name + suffix, kind, k=9) is None
    assert gemm("cublasSgemm_v2_64", F32, ldc=2**40) == offer_of(F32, False, ldc=2**40)


def check_what_we_do_not_honour_is_passed_on():
    name = "cublasGemmStridedBatchedEx"
    for handle in (1, 0, 0), (0, 1, 0), (0, 2, 0), (0, 3, 0), (0, 4, 0), (0, 0, 100):
        assert gemm(name, F32, handle) is None, handle
    changes = {"at": F16, "bt": F64, "ct": F16, "compute": TF32, "algo": 3, "h": 0, "ta": 9}
    changes |= {"alpha": 0, "beta": 0, "a": 0, "c": 0x3001, "lda": 899, "ldc": 699, "batch": -1}
    for word, value in changes.items():
        assert gemm(name, F32, **{word: value}) is None, word
    assert gemm("cublasSgemmEx", F64) is None
    # As PyTorch and CuPy make their calls.
    assert gemm(name, F32, (0, 16, 0)) and gemm(name, F64, (0, 3, 0)) and gemm(name, F32, algo=99)


def matmul(kind=F32, options=None, layouts=None, beta=0, c=0x3000, compute=None):
    """`options` are attributes by their numbers; `layouts` the same, by matrix and number."""

    def make(what, attributes, *arguments):
        made = c_void_p()
        assert getattr(cublas, f"cublasLt{what}Create")(byref(made), *map(c_int64, arguments)) == 0
        for number, value in attributes.items():
            setter = getattr(cublas, f"cublasLt{what}SetAttribute")
            assert setter(made, number, byref(value), c_int64(ctypes.sizeof(value))) == 0, number
        return made.value

    def layout(name, *shape):
        own = {n: value for (names, n), value in (layouts or {}).items() if name in names}
        return make("MatrixLayout", own, kind, *shape)

    desc = make("MatmulDesc", {3: c_int(1)} | (options or {}), compute or COMPUTE[kind], kind)
    zero, alpha, seven = map(addressof, SCALARS[kind])
    arguments = [0x10, desc, alpha, 0x1000, layout("a", 900, 700, 901), 0x2000]
    arguments += [layout("b", 900, 800, 902), seven if beta else zero, c]
    arguments += [layout("c", 700, 800, 903), 0x3000, layout("d", 700, 800, 903)]
    return outcome("cublasLtMatmul", [*arguments, 0x20, 0x30, 40, STREAM])


def check_cublaslt():
    bias = {7: c_int(4), 8: c_int64(0x4000)}
    for kind in F32, F64:
        assert matmul(kind, bias, c=0) == offer_of(kind, False, 0x4000, beta=0)
        assert matmul(kind, {8: c_int64(0x4000)}, beta=7) == offer_of(kind, False)
    batch = {("abcd", 5): c_int(5), ("a", 6): c_int64(2**33), ("cd", 6): c_int64(10**6)}
    assert matmul(layouts=batch, beta=7) == offer_of(F32, True)

    assert matmul(beta=7, c=0x6000) is matmul(compute=TF32) is None
    relu, bias_stride, scale, bias_type = {7: c_int(6)}, {10: c_int64(700)}, 17, {26: c_int(F16)}
    for option in relu, bias_stride, {scale: c_int64(64)}, bias_type, {8: c_int64(0)}:
        assert matmul(options=bias | option) is None, option
    for number, value in (1, F64), (2, 1), (4, 1), (5, 1), (6, 0), (15, 100):
        assert matmul(options={number: c_int(value)}) is None, number
    for name, (number, value) in itertools.product(
        "abcd", [(0, c_int(F16)), (1, c_int(1)), (2, c_int64(701)), (4, c_int64(9)), (5, c_int(2))]
    ):
        assert matmul(layouts={(name, number): value}, beta=7) is None, (name, number)


def check_a_failure_is_passed_on_unless_c_may_have_changed():
    ctypes.c_bool.in_dll(plugin, "fails").value = True
    assert matmul() is None
    state, (_, alpha, beta) = (c_int64 * 4)(), map(addressof, SCALARS[F32])
    arguments = [addressof(state), 0, 0, 999, 999, 999, alpha, 64, 999, 64, 999, beta, 64, 999]
    assert ours.cublasSgemm_v2(*map(c_int64, arguments)) == EXECUTION_FAILED
    assert noted(plugin) and not noted(cublas)
    ctypes.c_bool.in_dll(plugin, "fails").value = False


def check_cublas_keeps_its_own_calls():
    assert cublas.call_itself((c_int64 * 4)(), byref(c_double(1)), c_void_p(64)) == 100 + PASSED_ON
    assert noted(cublas) and not noted(plugin)


def check_each_caller_gets_its_own_version():
    CDLL("./libcublas.so.13", os.RTLD_GLOBAL)
    for version in 12, 13:
        caller = CDLL(f"./caller{version}.so")
        assert caller.call_cublas() == PASSED_ON
        assert noted(caller)[0] == version


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
print("all checks passed")
