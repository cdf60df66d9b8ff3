"""Messages in a group that is bound to a GPU of its own, which NCCL carries."""

import signal
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import Rank, same

pytestmark = pytest.mark.jobs("nccl2")


def bind(me: Rank) -> None:
    me.start_group("bound", device_id=me.device)


def pass_round(me: Rank, sent: list[Any], received: list[Any], **options: Any) -> list[Any]:
    """All sends stand first, so they would wait for ever if they went one by one."""
    return dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, tensor, me.next, **options) for tensor in sent]
        + [dist.P2POp(dist.irecv, tensor, me.previous, **options) for tensor in received]
    )


@pytest.mark.jobs("nccl3")
@pytest.mark.parametrize("how", ["default", "new_group", "split_group"])
def test_a_batch_is_one_kernel_of_nccls_and_no_copy_to_the_host(me: Rank, how: str) -> None:
    bind(me)
    group = None
    if how != "default":
        group = dist.new_group() if how == "new_group" else dist.split_group(None, [[0, 1, 2]])
    sent, received = [me.mine(300_001), me.mine(7, salt=1)], [me.blank(300_001), me.blank(7)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for work in pass_round(me, sent, received, group=group):
            work.wait()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events()]
    assert sum(name.startswith("ncclDevKernel_SendRecv") for name in names) == 1, names
    assert not any("DtoH" in name for name in names), names
    same(received, [me.of(me.previous, 300_001), me.of(me.previous, 7, salt=1)])


@pytest.mark.jobs("nccl3")
def test_single_messages_match_a_batch_and_need_no_third_rank(me: Rank) -> None:
    bind(me)
    received = me.blank(9, 4)
    for step in (1, 2):  # NCCL connects two ranks only in calls that they group alike
        ends = {dist.isend: (me.rank + step) % 3, dist.irecv: (me.rank - step) % 3}
        dist.batch_isend_irecv([dist.P2POp(op, me.blank(1), ends[op]) for op in ends])[0].wait()
    if me.rank == 0:
        dist.send(me.mine(9, 4)[:, ::2], 2)
        dist.recv(received[:, ::2], 2)
    elif me.rank == 2:
        for work in dist.batch_isend_irecv(
            [
                dist.P2POp(dist.irecv, received[:, ::2], 0),
                dist.P2POp(dist.isend, me.mine(9, 4)[:, ::2], 0),
            ]
        ):
            work.wait()
    if me.rank != 1:
        same(received[:, ::2], me.of(2 - me.rank, 9, 4)[:, ::2])
        same(received[:, 1::2], me.blank(9, 2))
    me.barrier()


@pytest.mark.parametrize("kind", ["tagged", "cpu"])
def test_other_messages_keep_a_work_each_and_take_any_source(me: Rank, kind: str) -> None:
    bind(me)
    device, tag = (me.device, 5) if kind == "tagged" else ("cpu", 0)
    sent, received = me.mine(9).to(device), me.blank(2, 9).to(device)
    sending, receiving = pass_round(me, [sent], [received[0]], tag=tag)
    sending.wait()
    receiving.wait()
    work: Any = dist.isend(sent, me.next, tag=tag)
    assert dist.recv(received[1], tag=tag) == me.previous
    work.wait()
    same(received.to(me.device), me.of(me.previous, 9).expand(2, 9))


def test_a_refused_message_sends_nothing_and_leaves_the_group_usable(me: Rank) -> None:
    bind(me)
    with pytest.raises(wigwag.ArgumentError, match="another tag"):
        dist.recv(me.blank(9))
    with pytest.raises(wigwag.ArgumentError, match="overlaps itself"):
        pass_round(me, [me.mine(9, salt=1)], [me.blank(1).expand(9)])
    total, received = me.mine(9), me.blank(9)
    dist.all_reduce(total)
    pass_round(me, [me.mine(9)], [received])[0].wait()
    same([total, received], [me.all(9).sum(0), me.of(me.previous, 9)])


@pytest.mark.parametrize("difference", ["shorter", "longer", "dtype"])
def test_both_sides_of_a_message_must_agree(me: Rank, difference: str) -> None:
    bind(me)
    data = me.mine({"shorter": (3, 5), "longer": (5, 3), "dtype": (5, 5)}[difference][me.rank])
    if me.rank == 1 and difference == "dtype":
        data = data.view(torch.int32)
    with pytest.raises(wigwag.MismatchError):
        (dist.send if me.rank == 0 else dist.recv)(data, me.next)
        data.tolist()
    me.barrier()


@pytest.mark.ruins_ranks
@pytest.mark.parametrize("is_first", [False, True])
def test_a_batch_names_a_rank_that_has_died(me: Rank, is_first: bool) -> None:
    bind(me)
    sent, received = me.mine(9), me.blank(9)
    if not is_first:  # which connects the two
        pass_round(me, [sent], [received])[0].wait()
    received.tolist()
    me.barrier()
    if me.rank == 1:
        me.stop(signal.SIGKILL)
    with pytest.raises(wigwag.PeerError, match=r"rank 1 .*died"):
        pass_round(me, [sent], [received])[0].wait()
        received.tolist()
