"""Making, splitting and destroying groups."""

import copy
import gc
import threading
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import Rank, check_held_falls_to, count_held, same
from torch.distributed.device_mesh import init_device_mesh

pytestmark = pytest.mark.jobs("cpu3", "cuda3")


def check_sum(me: Rank, group: Any, ranks: list[int]) -> None:
    data = me.mine(77)
    group.allreduce([data]).wait()
    same(data, me.all(77)[ranks].sum(0))


def test_overlapping_groups(me: Rank) -> None:
    for ranks in ([0, 2], [1, 2], [1]):
        group = dist.new_group(ranks)
        if me.rank in ranks:
            check_sum(me, group, ranks)
    check_sum(me, me.group, [0, 1, 2])


def test_a_split_takes_its_own_timeout_and_outlives_its_parent(me: Rank) -> None:
    ranks = [1] if me.rank == 1 else [0, 2]
    parent: Any = dist.new_group(timeout=timedelta(seconds=70))
    child = parent.split_group(ranks, timeout=timedelta(seconds=80), group_name=f"of{ranks}")
    options = [copy.deepcopy(g._get_backend(me.device).options) for g in (parent, child)]
    assert [o._timeout.seconds for o in options] == [70, 80]
    dist.destroy_process_group(parent)
    assert (child.rank(), child.size()) == (ranks.index(me.rank), len(ranks))
    check_sum(me, child, ranks)


@pytest.mark.jobs("cuda3")
def test_a_bound_device_makes_meshes_split(me: Rank) -> None:
    me.start_group("bound", device_id=me.device)
    mesh = init_device_mesh("cuda", (3, 1), mesh_dim_names=("data", "model"))
    check_sum(me, mesh.get_group("data"), [0, 1, 2])
    check_sum(me, mesh.get_group("model"), [me.rank])
    pair = dist.new_group([0, 1])  # asks rank 2 for a split without a colour
    if me.rank != 2:
        check_sum(me, pair, [0, 1])


@pytest.mark.jobs("cpu3")
def test_threads_use_their_own_groups_at_once(me: Rank) -> None:
    sums: dict[int, torch.Tensor] = {}

    def work(salt: int, group: Any) -> None:
        for _ in range(50):
            sums[salt] = me.mine(5000, salt=salt)
            dist.all_reduce(sums[salt], group=group)

    threads = [threading.Thread(target=work, args=(salt, dist.new_group())) for salt in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    same(sums, {salt: me.all(5000, salt=salt).sum(0) for salt in range(3)})


def test_destroying_a_group_finishes_its_calls(me: Rank) -> None:
    data, group = me.mine(1_000_000), dist.new_group()
    dist.all_reduce(data, group=group, async_op=True)
    dist.destroy_process_group(group)
    same(data, me.all(1_000_000).sum(0))
    with pytest.raises(wigwag.ArgumentError, match="destroyed"):
        check_sum(me, group, [0, 1, 2])


def test_groups_leave_no_descriptor_or_thread_behind(me: Rank) -> None:
    def make_and_destroy(cycles: int) -> None:
        for _ in range(cycles):
            group = dist.new_group()
            check_sum(me, group, [0, 1, 2])
            dist.destroy_process_group(group)
        gc.collect()
        me.barrier()

    make_and_destroy(3)
    before = count_held()
    me.barrier()
    make_and_destroy(20)
    check_held_falls_to(before)


@pytest.mark.jobs("cpu2")
def test_it_serves_beside_another_backend(me: Rank) -> None:
    me.start_group("mixed", "cpu:wigwag,cuda:gloo")
    assert me.group._get_backend(torch.device("cpu")).name() == "wigwag"
    check_sum(me, me.group, [0, 1])


@pytest.mark.jobs("cpu2")
def test_a_job_with_cpu_tensors_never_starts_cuda(me: Rank) -> None:
    check_sum(me, me.group, [0, 1])
    dist.barrier()
    assert not torch.cuda.is_initialized()
