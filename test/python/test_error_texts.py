"""Errors name groups, ranks, settings and calls as the program knows them."""

import os
import re
import signal
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import GROUP_TIMEOUT, Rank
from test_growing import admit, start
from test_reconfigure import handles_of, needs_reconfigure
from torch.distributed.device_mesh import DeviceMesh

pytestmark = pytest.mark.jobs("cpu3")
SHORT = timedelta(seconds=0.1)


def check_names(group: Any, name: str, ranks: list[int]) -> None:
    """The group's last rank aborts it, in an error that the others must understand."""
    if dist.get_rank() == ranks[-1]:
        group.abort()
        return
    with pytest.raises(wigwag.AbortError) as raised:
        group.allreduce([torch.ones(1)]).wait()
    where = f' in group "{name}" {ranks}' if name else ""
    assert f"allreduce #1 on rank {dist.get_rank()}{where}: rank {ranks[-1]} (" in str(raised.value)
    assert raised.value.ranks == (len(ranks) - 1,)


@pytest.mark.ruins_ranks
@pytest.mark.parametrize("default", ["wigwag", "gloo"])
def test_a_death_in_a_subgroup_gives_global_ranks(me: Rank, default: str) -> None:
    me.start_group("job", default)
    pair = dist.new_group([1, 2], backend="wigwag")
    me.barrier()
    if me.rank == 2:
        me.stop(signal.SIGKILL)
    if me.rank == 1:
        text = r'^allreduce #1 on rank 1 in group "1" \[1, 2\]: rank 2 \(.*\) died'
        with pytest.raises(wigwag.PeerError, match=text) as raised:
            dist.all_reduce(me.mine(9), group=pair)
        assert raised.value.ranks == (1,)


def test_each_kind_of_group_has_its_name(me: Rank) -> None:
    described = dist.new_group([1, 2], group_desc="tensor: \x1b[1m")
    long = dist.new_group([1, 2], group_desc="x" * 300)
    mesh = DeviceMesh("cpu", [[1], [2]], mesh_dim_names=("data", "model"))
    parent: Any = dist.new_group([1, 2], group_desc="parent")
    if me.rank != 0:
        child = parent.split_group([0, 1], group_name="4711", group_desc="child")
    me.barrier()
    if me.rank != 0:
        check_names(described, "tensor: \\u001b[1m", [1, 2])
        check_names(long, "x" * 200, [1, 2])
        check_names(mesh.get_group("data"), "mesh_data", [1, 2])
        check_names(child, "child", [1, 2])
    check_names(me.group, "", [0, 1, 2])


@pytest.mark.jobs("cpu4")
@pytest.mark.ruins_ranks
def test_a_subgroup_that_torch_has_shrunk_keeps_its_global_ranks(me: Rank) -> None:
    group = dist.new_group([1, 2, 3])
    if me.rank in (1, 3):
        group = dist.shrink_group([1], group)
    me.barrier()
    if me.rank in (1, 3):
        check_names(group, group.group_desc, [1, 3])


@needs_reconfigure
def test_a_reconfigured_subgroup_has_the_global_ranks_of_its_new_members(me: Rank) -> None:
    group = dist.new_group(group_desc="replicas")
    handles = handles_of(me, [2, 0], group)
    if me.rank != 1:
        dist._reconfigure(1, handles, group).wait()
    me.barrier()
    if me.rank != 1:
        check_names(group, "replicas", [2, 0])


@pytest.mark.ruins_ranks
def test_a_grown_and_a_shrunk_job_do_not_count_the_backends_own_calls(me: Rank) -> None:
    store = start(me, 2)
    admit(me, store, [2])
    assert (wigwag.recent_calls(), wigwag.finished_calls()) == ("", 0)
    pair = dist.new_group([1, 2], group_desc="grown")
    me.barrier()
    if me.rank != 0:
        check_names(pair, "grown", [1, 2])
    me.barrier()
    if me.rank == 0:
        me.stop(signal.SIGKILL)
    with pytest.raises(wigwag.PeerError):
        dist.barrier()
    assert wigwag.shrink() == [0]
    assert (wigwag.recent_calls(), wigwag.finished_calls()) == ("", 0)
    dist.barrier()
    assert wigwag.recent_calls() == "#1 barrier\n"


def test_a_timeout_is_called_by_the_setting_that_it_came_from(me: Rank) -> None:
    given = dist.new_group([1], timeout=SHORT)
    os.environ["WIGWAG_TIMEOUT"] = "0.2"
    try:
        usual = dist.new_group([1], timeout=dist.default_pg_timeout)
    finally:
        del os.environ["WIGWAG_TIMEOUT"]
    if me.rank == 1:
        for group, setting in (given, "0.1 s (timeout=)"), (usual, "0.2 s (WIGWAG_TIMEOUT)"):
            with pytest.raises(wigwag.TimeoutError, match=re.escape(setting)):
                group.recv([me.blank(1)], 0, 0).wait()


def test_a_subgroup_that_cannot_be_made_is_named(me: Rank) -> None:
    parent: Any = dist.new_group([1, 2], timeout=GROUP_TIMEOUT)
    if me.rank != 1:
        return
    # Older versions of torch tell a backend the description only later.
    is_told = hasattr(torch._C._distributed_c10d._DistributedBackendOptions, "group_desc")
    name = "pair" if is_told else "2"
    start = rf'^cannot make group "{name}" of the global ranks \[1, 2\]'
    with pytest.raises(wigwag.SetupError, match=f"{start}, whose rank 1 is global rank 2: ") as no:
        dist.new_group([1, 2], timeout=SHORT, group_desc="pair")
    assert no.value.ranks == (1,)
    parent.set_timeout(SHORT)
    start = start.replace(f'"{name}"', '"half"')
    with pytest.raises(wigwag.TimeoutError, match=f"{start}: forming a group on rank 1 .* rank 2"):
        parent.split_group([0, 1], group_name="4711", group_desc="half")


def test_the_backends_own_errors_give_global_ranks(me: Rank) -> None:
    pair = dist.new_group([1, 2])
    if me.rank != 0:
        with pytest.raises(wigwag.MismatchError, match=f"on rank {me.rank}: rank {3 - me.rank} "):
            dist.all_reduce(me.mine(me.rank).to_sparse(), group=pair)


def test_a_colon_in_a_name_does_not_make_one_failure_count_as_two(me: Rank) -> None:
    groups = [dist.new_group([1, 2], group_desc=f"stage: {stage}") for stage in range(2)]
    me.barrier()
    if me.rank == 2:
        for group in groups:
            group.abort()
    if me.rank == 1:
        first, _ = [dist.all_reduce(me.mine(9), group=group, async_op=True) for group in groups]
        with pytest.raises(wigwag.AbortError):
            first.wait()
        dist.destroy_process_group(groups[1])  # which raises an error that nobody has seen


@pytest.mark.parametrize("differs", ["operation", "dtype", "dimensions"])
def test_sparse_calls_that_differ_are_named_as_they_were_made(me: Rank, differs: str) -> None:
    data, op = me.mine(4), dist.ReduceOp.SUM
    if me.rank == 1:
        op = dist.ReduceOp.AVG if differs == "operation" else op
        data = {"dtype": data.double(), "dimensions": data.view(2, 2)}.get(differs, data)
    text = {"operation": "AVG", "dtype": "Double", "dimensions": r"\[2, 2\]"}[differs]
    with pytest.raises(wigwag.MismatchError, match=f"^sparse allreduce on .*{text}"):
        dist.all_reduce(data.to_sparse(), op)


def test_a_sparse_call_fails_under_its_own_name(me: Rank) -> None:
    late, mixed = dist.new_group(), dist.new_group()
    with pytest.raises(wigwag.MismatchError, match="sparse allreduce") as raised:
        dist.all_reduce(me.mine(4).to_sparse() if me.rank else me.mine(4), group=mixed)
    assert "allgather" not in str(raised.value)
    if me.rank == 0:
        late.set_timeout(SHORT)
        with pytest.raises(wigwag.TimeoutError, match=r"^sparse allreduce #1 "):
            dist.all_reduce(me.mine(4).to_sparse(), group=late)
        assert wigwag.recent_calls(late) == "#1 sparse allreduce (unfinished)\n"
