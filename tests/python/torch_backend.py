"""Stock features on the "gemmate" back end, on each rank: torch_backend.py FOLDER DEVICE,DEVICE."""

import copy
import os
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.testing import assert_close

import gemmate.torch
from gemmate.torch.joining import launcher_job
from gemmate.torch.work import _waiter, wait_for_callbacks
from torch_checks import from_all, refused, run_checks, warns

FOLDER, DEVICES = Path(sys.argv[1]), sys.argv[2].split(",")
ME, SIZE = launcher_job().rank, launcher_job().size
DEVICE = torch.device(DEVICES[ME % len(DEVICES)])
WIDTH, ROWS = 130, 72  # a weight, and the rows of a rank, are too large for MPI's eager sends
if DEVICE.type == "cuda" and ME == 0:
    torch.cuda.set_device(0)  # the other ranks' GPUs are found later, from their tensors
gemmate.torch.init_process_group("gemmate", timeout=150)


def network():
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(SIZE)]
    return nn.Sequential(*layers).double()


def problem():
    """A model, a batch, and a copy of the model with one process's gradients."""
    model = network()
    x, y = torch.randn(2, 2 * SIZE * ROWS, WIDTH, dtype=torch.float64)
    whole = copy.deepcopy(model)
    functional.mse_loss(whole(x), y).backward()
    return model.to(DEVICE), x.to(DEVICE), y.to(DEVICE), whole


def same(got, wanted):
    assert_close(got.cpu(), wanted.cpu(), rtol=1e-11, atol=1e-14)


def values(rank, *shape, dtype=torch.float64):
    count = torch.Size(shape).numel()
    return (torch.arange(count).view(shape) % 5 + rank).to(DEVICE, dtype)


def check_ddp():
    model, x, y, whole = problem()
    if ME > 0:
        nn.init.zeros_(model[0][0].weight)
    ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)
    for _ in range(3):  # the second step has new buckets
        ddp.zero_grad()
        functional.mse_loss(ddp(x[ME::SIZE]), y[ME::SIZE]).backward()
        for got, wanted in zip(model.parameters(), whole.parameters(), strict=True):
            same(got.grad, wanted.grad)


def check_a_hook_may_wait_for_a_call_in_a_callback():
    def average_twice(_, bucket):
        def again(first):
            return dist.all_reduce(first.value()[0] / SIZE, async_op=True).get_future().wait()[0]

        return dist.all_reduce(bucket.buffer() / SIZE, async_op=True).get_future().then(again)

    model, x, y, whole = problem()
    ddp = nn.parallel.DistributedDataParallel(model)
    ddp.register_comm_hook(None, average_twice)
    functional.mse_loss(ddp(x[ME::SIZE]), y[ME::SIZE]).backward()
    same(model[0][0].weight.grad, whole[0][0].weight.grad)


# Wherever there is a GPU, PowerSGD synchronises its tensors' device, and fails if that is the CPU.
@patch("torch.cuda.is_available", lambda: DEVICE.type == "cuda")
def check_callbacks_start_collectives_in_one_order():
    """PowerSGD with buckets of one size, on ranks that are late at different moments."""

    def late(state, bucket):
        time.sleep(0.01 * ((ME + bucket.index()) % 2))
        return powerSGD_hook.powerSGD_hook(state, bucket)

    def one_at_a_time(state, bucket):
        future = powerSGD_hook.powerSGD_hook(state, bucket)
        future.wait()
        return future

    gradients = []
    for hook in (late, one_at_a_time):
        torch.manual_seed(0)
        model = nn.Sequential(*[nn.Linear(WIDTH, WIDTH) for _ in range(6)]).to(DEVICE).double()
        ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)
        ddp.register_comm_hook(powerSGD_hook.PowerSGDState(None, 2, 2), hook)
        for step in range(4):
            ddp(values(ME + step, 3, WIDTH)).square().mean().backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters()]))
    same(*gradients)


def check_a_balancer_shares_mpi_with_the_back_end():
    model, x, y, whole = problem()
    ddp = nn.parallel.DistributedDataParallel(model)
    sampler = gemmate.torch.BalancedBatchSampler(len(x), len(x), shares=range(1, SIZE + 1))
    gemmate.torch.Balancer(ddp, torch.optim.SGD(ddp.parameters()), sampler)
    (rows,) = sampler
    functional.mse_loss(ddp(x[rows]), y[rows]).backward()
    same(model[0][0].weight.grad, whole[0][0].weight.grad)


def check_fsdp2_and_distributed_checkpoints():
    model, x, y, whole = problem()
    mesh = init_device_mesh(DEVICE.type, (SIZE,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    functional.mse_loss(model(x[ME::SIZE]), y[ME::SIZE]).backward()
    for got, wanted in zip(model.parameters(), whole.parameters(), strict=True):
        same(got.grad.full_tensor(), wanted.grad)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9).full_tensor()
    same(norm, nn.utils.clip_grad_norm_(whole.parameters(), 1e9))

    dcp.save(model.state_dict(), checkpoint_id=FOLDER / f"dcp-{SIZE}")
    sharded = {name: torch.zeros_like(each) for name, each in model.state_dict().items()}
    unsharded = {name: torch.zeros_like(each) for name, each in whole.state_dict().items()}
    for state in (sharded, unsharded):
        dcp.load(state, checkpoint_id=FOLDER / f"dcp-{SIZE}")
    for name, wanted in whole.state_dict().items():
        same(sharded[name].full_tensor(), wanted)
        same(unsharded[name], wanted)


def check_pipelining():
    for kind in (pipelining.Schedule1F1B, pipelining.ScheduleGPipe):
        model, x, y, whole = problem()
        stage = pipelining.PipelineStage(model[ME], ME, SIZE, DEVICE)
        kind(stage, 2 * SIZE, functional.mse_loss).step(*[x] * (ME == 0), target=y)
        same(model[ME][0].weight.grad, whole[ME][0].weight.grad)


def check_reductions():
    wanted = torch.stack([values(rank, 90, 100) for rank in range(SIZE)])
    ops = {"SUM": torch.sum, "AVG": torch.mean, "PRODUCT": torch.prod, "MAX": torch.amax}
    for name, reduce in ops.items():
        tensor = values(ME, 90, 100)
        dist.all_reduce(tensor.T, getattr(dist.ReduceOp, name))  # not contiguous
        same(tensor, reduce(wanted, 0))
    tensor = values(ME, 90, 100)
    dist.reduce(tensor, SIZE - 1)
    same(tensor, wanted.sum(0) if ME == SIZE - 1 else wanted[ME])
    dist.reduce_scatter(tensor, [values(ME + rank, 90, 100) for rank in range(SIZE)])
    same(tensor, wanted.sum(0) + SIZE * ME)
    flags = torch.tensor([ME == 0, True, False], device=DEVICE)
    dist.all_reduce(flags)
    assert flags.view(torch.uint8).tolist() == [1, 1, 0]
    # On a GPU, the additions are still queued when the call is made.
    tensor = torch.zeros(1 << (22 if "cuda" in DEVICES else 10), device=DEVICE)
    for _ in range(100):
        tensor += 1
    assert (dist.all_reduce(tensor, async_op=True).get_future().wait()[0] == 100 * SIZE).all()


def check_calls_that_move_data():
    everyone = [values(rank, 3, dtype=torch.int16) for rank in range(SIZE)]
    got = [torch.zeros_like(each) for each in everyone]
    dist.all_gather(got, everyone[ME])
    assert_close(got, everyone)
    got = [torch.zeros_like(each) for each in everyone]
    dist.gather(everyone[ME], got if ME == 1 else None, 1)
    assert ME != 1 or torch.stack(got).equal(torch.stack(everyone))
    dist.scatter(got[0], everyone[::-1] if ME == 1 else None, 1)
    assert got[0].equal(everyone[-1 - ME])
    column = values(ME, 4, 4)
    dist.broadcast(column[:, 1], 1)
    same(column[:, :2], torch.stack([values(ME, 4, 4)[:, 0], values(1, 4, 4)[:, 1]], 1))
    rows = torch.empty(SIZE * (ME + 1), device=DEVICE)
    sent = torch.full((sum(range(SIZE + 1)),), float(ME), device=DEVICE)
    dist.all_to_all_single(rows, sent, [ME + 1] * SIZE, list(range(1, SIZE + 1)))
    assert rows.tolist() == sorted(list(range(SIZE)) * (ME + 1))
    assert from_all({"rank": ME}) == [{"rank": rank} for rank in range(SIZE)]


def check_a_call_does_not_overtake_a_collective_on_its_tensor():
    total = sum(values(rank, 90, 100) for rank in range(SIZE))

    def summed_soon(view=lambda tensor: tensor):
        """Rank 0 starts first, so its sum cannot be ready when it makes its next call."""
        dist.barrier()
        time.sleep(0.05 * (ME > 0))
        dist.all_reduce(view(tensor := values(ME, 90, 100)), async_op=True)
        return tensor

    parts = [torch.empty_like(total) for _ in range(SIZE)]
    dist.all_gather(parts, summed_soon())
    same(torch.stack(parts), total.expand(SIZE, -1, -1))
    dist.reduce_scatter(parts[0], [summed_soon(torch.t)] * SIZE)
    same(parts[0], SIZE * total)
    dist.reduce(tensor := summed_soon(), 1)
    same(tensor, total * (SIZE if ME == 1 else 1))


def check_a_collective_reads_what_an_earlier_callback_wrote():
    def result(call, is_late):
        """If late, the strided input is written only once the call waits for callbacks."""
        mine, waits = values(ME, SIZE, 3), threading.Event()
        tensor, out = mine.new_zeros(3, SIZE).T, mine.new_zeros(SIZE, SIZE, 3)
        work = dist.barrier(async_op=True)
        _waiter(os.getpid()).tasks.put(waits.wait if is_late else waits.set)
        written = work.get_future().then(lambda _: tensor.copy_(mine))
        if not is_late:
            written.wait()
        target = "gemmate.torch.backend.wait_for_callbacks"
        with patch(target, lambda: (waits.set(), wait_for_callbacks())):
            call(tensor, out)
        return torch.cat([tensor[None], out])

    calls = {
        "all_reduce": lambda x, _: dist.all_reduce(x),
        "reduce": lambda x, _: dist.reduce(x, 1),
        "broadcast": lambda x, _: dist.broadcast(x, 1),
        "all_gather": lambda x, out: dist.all_gather(list(out), x),
        "all_gather_into_tensor": lambda x, out: dist.all_gather_into_tensor(out.view(-1, 3), x),
        "reduce_scatter": lambda x, out: dist.reduce_scatter(out[0, 0], list(x)),
        "reduce_scatter_tensor": lambda x, out: dist.reduce_scatter_tensor(out[0, :1], x),
        "gather": lambda x, out: dist.gather(x, list(out) if ME == 1 else None, 1),
        "scatter": lambda x, out: dist.scatter(out[0, 0], list(x) if ME == 1 else None, 1),
        "all_to_all_single": lambda x, out: dist.all_to_all_single(out[0], x),
    }
    wrong = [
        name for name, call in calls.items() if not result(call, True).equal(result(call, False))
    ]
    assert not wrong, wrong


def check_all_gather_sends_one_copy_of_a_strided_tensor():
    parts = [values(0, 4, 3) for _ in range(SIZE)]
    with patch("gemmate.torch.backend.bytes_of", wraps=gemmate.torch.backend.bytes_of) as as_bytes:
        dist.all_gather(parts, values(ME, 3, 4).T)
    assert_close(parts, [values(rank, 3, 4).T for rank in range(SIZE)])
    arrays = {call.args[0].data_ptr() for call in as_bytes.call_args_list}
    assert len(arrays - {part.data_ptr() for part in parts}) == 1


def check_a_broadcast_s_root_may_send_its_tensor_meanwhile():
    tensor = values(ME, 90, 100)
    if ME == 1:
        dist.recv(tensor, 0)
    work = dist.broadcast(tensor, 0, async_op=True)
    if ME == 0:
        dist.send(tensor, 1)
    work.wait()
    same(tensor, values(0, 90, 100))


def check_a_late_message_holds_up_no_other_future():
    if ME == 0:
        late = dist.irecv(values(9, 3), 1).get_future()
    dist.all_reduce(values(ME, 3), async_op=True).get_future().wait()
    dist.barrier()
    if ME == 1:
        dist.send(values(1, 3), 0)
    if ME == 0:
        same(late.wait()[0], values(1, 3))


def check_groups_and_tags_keep_messages_apart():
    last, ends = SIZE - 1, dist.new_group([0, SIZE - 1])
    ways = list(enumerate([(None, 0), (None, 7), (ends, 0)]))
    if ME == 0:
        works = [dist.isend(values(n, 300_000), last, group, tag) for n, (group, tag) in ways]
        assert not works[0].is_completed()
    dist.barrier()
    for number, (group, tag) in reversed(ways * (last == ME)):
        dist.recv(tensor := values(9, 300_000), 0, group, tag)
        same(tensor, values(number, 300_000))
    if ME in (0, last):
        dist.all_reduce(tensor := values(ME, 9), group=ends)
        same(tensor, values(0, 9) + values(last, 9))
    assert ME != 0 or all(work.wait() for work in works)


def check_errors_are_never_swallowed():
    assert refused("disagree", lambda: dist.all_reduce(values(0, 1 + ME)))
    assert refused("ReduceOp.BXOR", lambda: dist.all_reduce(values(0, 1), dist.ReduceOp.BXOR))
    assert refused("give src", lambda: dist.recv(values(0, 1)))
    ddp = nn.parallel.DistributedDataParallel(network().to(DEVICE))
    try:
        ddp(values(0, 1, WIDTH)).sum().backward() if ME == 0 else dist.barrier()
        raise AssertionError("a failed all-reduce passed for DDP's gradients")
    except (RuntimeError, gemmate.InputError) as error:
        assert "disagree" in str(error), error
    if ME == 0:
        work = dist.barrier(async_op=True)
        try:
            work.wait(timedelta(milliseconds=10))
            raise AssertionError("the barrier passed without the others")
        except gemmate.CommError:
            pass
    launcher_job().all_gather("")
    work.wait() if ME == 0 else dist.barrier()
    with patch("torch.__version__", "2.4.0"), warns("tested with PyTorch 2.11"):
        dist.new_group()


run_checks(globals())
