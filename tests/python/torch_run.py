"""PyTorch's products on a GPU, under `gemmate run`. It does not import gemmate."""

import random
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F

RANDOM = random.Random(0)
torch.manual_seed(0)
torch.set_default_device("cuda")
# Largest errors, as parts of the largest element. TF32 would give 3e-4.
TOLERANCE = {torch.float64: 1e-13, torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def operand(*shape, dtype=torch.float32):
    """Dense, or a part of a larger array that has NaN around it; by rows or by columns."""
    *batch, rows, cols = shape
    turned, edge = RANDOM.random() < 0.5, RANDOM.choice([0, 0, 1, 4])
    rows, cols = (cols, rows) if turned else (rows, cols)
    whole = torch.full((*batch, rows + 2 * edge, cols + 2 * edge), torch.nan, dtype=dtype)
    part = whole[..., edge : edge + rows, edge : edge + cols].normal_()
    return part.mT if turned else part


def exact(a, b):
    """In complex numbers, which are never taken."""
    return (a.to(torch.complex128) @ b.to(torch.complex128)).real


def assert_close(found, wanted, what):
    error = ((found - wanted).abs().max() / wanted.abs().max()).item()
    assert error < TOLERANCE[found.dtype], (what, found.shape, found.dtype, error)


def products(a, b, c, bias):
    """Each operation's result, with poisoned outputs where it can be given one."""
    return {
        "mm": torch.mm(a[0], b[0], out=torch.full_like(c[0], torch.nan)),
        "addmm": torch.addmm(c[0], a[0], b[0], alpha=-2, beta=0.5),
        "addmm_": c[1].clone().addmm_(a[1], b[1]),
        "bmm": torch.bmm(a, b, out=torch.full_like(c, torch.nan)),
        "baddbmm": torch.baddbmm(c, a, b[:1].expand_as(b), beta=3),
        "linear": F.linear(a[1], b[1].T, bias),
    }


def assert_right(found, a, b, c, bias):
    ab, c = exact(a, b), c.double()
    wanted = {"mm": ab[0], "addmm": 0.5 * c[0] - 2 * ab[0], "addmm_": c[1] + ab[1], "bmm": ab}
    wanted |= {"baddbmm": 3 * c + exact(a, b[0]), "linear": ab[1] + bias}
    for name, result in found.items():
        assert_close(result, wanted[name], (name, a.stride(), b.stride(), c.stride()))


def operands(m, n, k, dtype=torch.float32):
    matrices = (operand(2, *shape, dtype=dtype) for shape in ((m, k), (k, n), (m, n)))
    return *matrices, 50 * torch.randn(n, dtype=dtype)


def check_random_shapes_strides_and_types():
    for dtype in [torch.float32] * 16 + [torch.float64] * 4 + [torch.bfloat16, torch.float16]:
        grain = RANDOM.choice([1, 4, 64])
        sides = [
            RANDOM.choice([RANDOM.randint(1500, 3500)] * 7 + [RANDOM.randint(1, 600)])
            for _ in "mnk"
        ]
        given = operands(*(-(-side // grain) * grain for side in sides), dtype)
        assert_right(products(*given), *given)


def check_a_product_that_float64_gains_on():
    a, b = (operand(8192, 8192, dtype=torch.float64) for _ in "ab")
    assert_close((a @ b)[::97], exact(a[::97], b), "mm")


def check_graphs_keep_their_workspace():
    """Two graphs run at once, beside products that are not captured, after a third has ended."""
    cases = []
    for side in 3072, 2560, 2816:
        given = operands(side, side, side)
        products(*given)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            found = products(*given)
        cases.append((graph, torch.cuda.Stream(), given, found))
        if side == 3072:
            cases.pop()[0].reset()
    others = operands(2560, 2560, 2560)
    for _ in range(2):
        for _, _, given, _ in cases:
            given[0].normal_()
        torch.cuda.synchronize()
        for graph, stream, *_ in cases:
            with torch.cuda.stream(stream):
                graph.replay()
        eager = products(*others)
        torch.cuda.synchronize()
        assert_right(eager, *others)
        for _, _, given, found in cases:
            assert_right(found, *given)


def check_threads_with_their_own_streams_and_gpus():
    def work(index):
        gpu = index % torch.cuda.device_count()
        with torch.cuda.device(gpu), torch.cuda.stream(torch.cuda.Stream()):
            a, b = torch.zeros(2, 2560, 2560, device="cuda")
            torch.cuda._sleep(10**7)  # A product on another stream would see the zeros.
            a.normal_(), b.normal_()
            for found in [a @ b for _ in range(8)]:
                assert_close(found, exact(a, b), index)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def check_infinities_and_nan_stay_in_their_rows():
    a, b = operand(2560, 2560), operand(2560, 2560)
    a[3, 5], a[7, 9] = torch.inf, torch.nan
    found = a @ b
    assert torch.equal(found[3], b[5] * torch.inf) and found[7].isnan().all()
    assert_close(found[8:], exact(a[8:], b), "mm")


def check_tf32_is_left_to_cublas():
    a, b = operand(2560, 2560), operand(2560, 2560)
    torch.set_float32_matmul_precision("high")
    assert (a @ b).isfinite().all()
    torch.set_float32_matmul_precision("highest")


for name, check in list(globals().items()):
    if name.startswith("check_"):
        print(name, flush=True)
        check()
print("all checks passed")
