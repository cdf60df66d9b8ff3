"""torch's parallel strategies end with the weights that one process computes."""

import copy
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from ranks import Rank, same
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.jobs("cpu3", "cuda2")
WIDTH = 6
STEPS = 4


def network(me: Rank) -> nn.Sequential:
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(WIDTH, 12), nn.Sigmoid(), nn.Linear(12, WIDTH)).to(me.device)


def batch(me: Rank, rank: int, step: int) -> torch.Tensor:
    return me.of(rank, 5, WIDTH, salt=step) / 50 - 1


def descend(optimizer: Any, loss_at: Callable[[int], torch.Tensor], steps: int = STEPS) -> None:
    for step in range(steps):
        optimizer.zero_grad()
        loss_at(step).backward()
        optimizer.step()


def error(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(inputs).float(), inputs)


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=0.5)


def weights(model: nn.Module) -> list[torch.Tensor]:
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def check_data_parallel(
    me: Rank, model: nn.Module, optimizer: Any = None, tolerance: float = 1e-5
) -> None:
    descend(optimizer or sgd(model), lambda step: error(model, batch(me, me.rank, step)))
    alone = network(me)
    descend(
        sgd(alone), lambda step: error(alone, torch.cat([batch(me, r, step) for r in me.ranks]))
    )
    same(weights(model), weights(alone), tolerance)


def shard(model: nn.Sequential, **options: Any) -> nn.Module:
    for part in (model[0], model[2], model):
        fully_shard(part, **options)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": True},
        {"static_graph": True},
        {"find_unused_parameters": True},
    ],
    ids=["plain", "many_buckets", "static_graph", "find_unused"],
)
def test_ddp(me: Rank, options: dict[str, Any]) -> None:
    check_data_parallel(me, DistributedDataParallel(network(me), **options))


def skipping_needless_gpu_waits(me: Rank) -> Any:
    """On a machine with a GPU, torch's PowerSGD takes the CPU for one, and raises."""
    return mock.patch("torch.cuda.synchronize") if me.device.type == "cpu" else nullcontext()


@pytest.mark.parametrize("hook", ["fp16", "power_sgd"])
def test_ddp_with_a_communication_hook(me: Rank, hook: str) -> None:
    model = DistributedDataParallel(network(me))
    if hook == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    else:  # of full rank, and so exact
        state = powerSGD_hook.PowerSGDState(None, WIDTH, 2, min_compression_rate=0)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    with skipping_needless_gpu_waits(me):
        check_data_parallel(me, model, tolerance=2e-3)


def with_powersgd(me: Rank, matrix_rank: int, waits: bool) -> tuple[Any, set[int]]:
    """A model whose ranks are ever later in their hooks, and the buckets that these have seen."""
    buckets = set()

    def hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        buckets.add(bucket.index())
        time.sleep(0.02 * me.rank)
        future = powerSGD_hook.powerSGD_hook(state, bucket)
        if waits:
            future.wait()
        return future

    model = DistributedDataParallel(network(me), bucket_cap_mb=1e-4)
    state = powerSGD_hook.PowerSGDState(None, matrix_rank, 2, min_compression_rate=0)
    model.register_comm_hook(state, hook)
    return model, buckets


@pytest.mark.jobs("cpu3")
@pytest.mark.parametrize("waits", [False, True], ids=["as_it_is", "wrapped"])
def test_ddp_with_powersgd_in_several_buckets_and_a_slow_rank(me: Rank, waits: bool) -> None:
    model, buckets = with_powersgd(me, WIDTH, waits)
    with skipping_needless_gpu_waits(me):
        check_data_parallel(me, model, tolerance=2e-3)
    assert len(buckets) > 1


@pytest.mark.jobs("cpu3")
def test_ddp_with_powersgd_when_ranks_run_out_of_data(me: Rank) -> None:
    def train(waits: bool) -> list[torch.Tensor]:
        model, buckets = with_powersgd(me, 2, waits)
        with skipping_needless_gpu_waits(me), Join([model]):
            descend(sgd(model), lambda step: error(model, batch(me, me.rank, step)), 3 + me.rank)
        assert len(buckets) > 1
        return weights(model)

    same(train(waits=False), train(waits=True))


def test_ddp_with_a_sharded_optimizer(me: Rank) -> None:
    model = DistributedDataParallel(network(me))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.5)
    check_data_parallel(me, model, optimizer)


def test_ddp_when_ranks_run_out_of_data(me: Rank) -> None:
    model, alone = DistributedDataParallel(network(me)), network(me)
    with Join([model]):
        descend(sgd(model), lambda step: error(model, batch(me, me.rank, step)), me.rank + 1)

    def loss_of_those_left(step: int) -> torch.Tensor:
        losses = [error(alone, batch(me, rank, step)) for rank in me.ranks[step:]]
        return torch.stack(losses).sum() / me.size

    descend(sgd(alone), loss_of_those_left, me.size)
    same(weights(model), weights(alone), 1e-5)


def test_ddp_with_sparse_gradients(me: Rank) -> None:
    torch.manual_seed(1)
    alone = nn.Embedding(101, 3, sparse=True).to(me.device)
    model = DistributedDataParallel(copy.deepcopy(alone))
    descend(sgd(model), lambda step: model(me.mine(9, salt=step).long()).sin().mean())
    descend(sgd(alone), lambda step: alone(me.all(9, salt=step).long()).sin().mean())
    same(weights(model), weights(alone), 1e-5)


@pytest.mark.jobs("cuda2")
def test_synchronised_batch_norm(me: Rank) -> None:
    norm = nn.SyncBatchNorm(WIDTH).to(me.device)
    whole = nn.BatchNorm1d(WIDTH).to(me.device)(me.all(5, WIDTH).flatten(0, 1))
    same(norm(me.mine(5, WIDTH)), whole.chunk(me.size)[me.rank], 1e-5)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["float32", "bfloat16"])
def test_fsdp(me: Rank, dtype: torch.dtype | None) -> None:
    mesh = init_device_mesh(me.device.type, (me.size,))
    model = shard(network(me), mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    check_data_parallel(me, model, tolerance=1e-2 if dtype else 1e-5)


@pytest.mark.jobs("cpu4", "cuda4")
@pytest.mark.ruins_ranks  # no other test needs four
def test_hybrid_fsdp(me: Rank) -> None:
    mesh = init_device_mesh(me.device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
    check_data_parallel(me, shard(network(me), mesh=mesh))


def test_tensor_parallel(me: Rank) -> None:
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    mesh = init_device_mesh(me.device.type, (me.size,))
    model, alone = parallel.parallelize_module(network(me), mesh, plan), network(me)
    descend(sgd(model), lambda step: error(model, batch(me, 0, step)))
    descend(sgd(alone), lambda step: error(alone, batch(me, 0, step)))
    same(weights(model), weights(alone), 1e-5)


def test_dtensor_changes_placement(me: Rank) -> None:
    mesh = init_device_mesh(me.device.type, (me.size,))
    rows = distribute_tensor(me.mine(5, 7), mesh, [Shard(0)])
    same(rows.redistribute(mesh, [Shard(1)]).full_tensor(), me.of(0, 5, 7))
    terms = DTensor.from_local(me.mine(5, 7), mesh, [Partial()])
    same(terms.redistribute(mesh, [Shard(1)]).full_tensor(), me.all(5, 7).sum(0))


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_pipeline_parallel(me: Rank, schedule: str) -> None:
    if me.uses_nccl:  # so that it carries the messages too
        me.start_group("bound", device_id=me.device)
    torch.manual_seed(1)
    alone = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in me.ranks)).to(me.device)
    layer, inputs = copy.deepcopy(alone[me.rank]), me.of(0, 12, WIDTH) / 50
    stage = pipelining.PipelineStage(layer, me.rank, me.size, me.device)
    runner = getattr(pipelining, schedule)(stage, 4, loss_fn=nn.functional.mse_loss)
    if me.rank == 0:
        runner.step(inputs)
    else:
        runner.step(target=inputs if me.rank == me.size - 1 else None)
    error(alone, inputs).backward()
    same([p.grad for p in layer.parameters()], [p.grad for p in alone[me.rank].parameters()], 1e-5)


@pytest.mark.parametrize("in_background", [False, True])
def test_distributed_checkpoint(me: Rank, in_background: bool) -> None:
    mesh = init_device_mesh(me.device.type, (me.size,))
    saved, loaded = (shard(network(me), mesh=mesh) for _ in range(2))
    for parameter in loaded.parameters():
        nn.init.zeros_(parameter)
    save: Any = checkpoint.async_save if in_background else checkpoint.save
    outcome = save(saved.state_dict(), checkpoint_id=me.folder / "checkpoint")
    if in_background:
        outcome.result()
    checkpoint.load(loaded.state_dict(), checkpoint_id=me.folder / "checkpoint")
    same(weights(loaded), weights(network(me)))


def test_functional_collectives_under_torch_compile(me: Rank) -> None:
    group = me.group

    @torch.compile(backend="aot_eager", fullgraph=True)
    def shuffle(data: torch.Tensor) -> list[torch.Tensor]:
        part = functional.reduce_scatter_tensor(data + 1, "sum", 0, group)
        whole = functional.all_gather_tensor(2 * part, 0, group)
        swapped = functional.all_to_all_single(data, None, None, group)
        return [whole - functional.all_reduce(data, "max", group), swapped + 0]

    everyone = me.all(me.size, 4)
    want = [2 * (everyone + 1).sum(0) - everyone.amax(0), everyone[:, me.rank]]
    same(shuffle(me.mine(me.size, 4)), want)
