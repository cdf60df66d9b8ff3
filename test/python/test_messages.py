"""Sends and receives."""

import os
import signal
import time
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wigwag
from ranks import Rank, same, wait_in_way, wait_until


@pytest.mark.parametrize("count", [0, 5, 3_000_001])
@pytest.mark.parametrize("batched", [False, True], ids=["apart", "batched"])
def test_all_ranks_send_before_any_receives(me: Rank, count: int, batched: bool) -> None:
    sent, received = me.mine(count), me.blank(count)
    works: list[Any]
    if batched:
        works = dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, sent, me.next), dist.P2POp(dist.irecv, received, me.previous)]
        )
    else:
        works = [dist.isend(sent, me.next), dist.irecv(received, me.previous)]
    for work in works:
        work.wait()
    same(received, me.of(me.previous, count))


def test_messages_match_by_tag_and_then_in_order(me: Rank) -> None:
    tags = [7, -3, 7, 0]
    works: list[Any] = [
        dist.isend(me.mine(9, salt=index), me.next, tag=tag) for index, tag in enumerate(tags)
    ]
    for index in (3, 0, 1, 2):
        received = me.blank(9)
        dist.recv(received, me.previous, tag=tags[index])
        same(received, me.of(me.previous, 9, salt=index))
    for work in works:
        work.wait()


def test_a_receive_from_any_source_tells_which(me: Rank) -> None:
    if me.rank != 1:
        dist.send(me.mine(9), 1)
        return
    received = me.blank(me.size, 9)
    for _ in range(me.size - 1):
        message = me.blank(9)
        received[dist.recv(message)] = message
    received[1] = me.mine(9)
    same(received, me.all(9))


def test_a_rank_can_send_to_itself(me: Rank) -> None:
    received = me.blank(9)
    operations = [
        dist.P2POp(dist.irecv, received, me.rank),
        dist.P2POp(dist.isend, me.mine(9), me.rank),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    same(received, me.mine(9))


@pytest.mark.jobs("cpu3", "cuda3")
def test_a_message_needs_no_third_rank(me: Rank) -> None:
    group = dist.new_group()
    data = me.mine(9)
    if me.rank == 0:
        dist.send(data, 2, group)
    elif me.rank == 2:
        dist.recv(data, 0, group)
        same(data, me.of(0, 9))
    me.barrier()


def test_a_send_goes_on_when_its_work_and_tensor_are_dropped(me: Rank) -> None:
    count = 1_000_000
    dist.isend(me.mine(count), me.next)
    torch.zeros(count, device=me.device)  # would take the tensor's memory if that were free
    me.barrier()
    received = me.blank(count)
    dist.recv(received, me.previous)
    same(received, me.of(me.previous, count))


def test_each_message_of_a_batch_has_a_work_of_its_own(me: Rank) -> None:
    answer = me.blank(9)
    if me.rank == 0:
        sent, received = dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, me.mine(9), 1), dist.P2POp(dist.irecv, answer, 1)]
        )
        sent.wait()
        dist.barrier()
        received.wait()
        same(answer, me.mine(9) + 1)
        return
    if me.rank == 1:
        dist.recv(answer, 0)
    dist.barrier()
    if me.rank == 1:
        dist.send(answer + 1, 0)


@pytest.mark.jobs("cpu2", "cuda2")
def test_a_receive_times_out_only_while_it_is_waited_for(me: Rank) -> None:
    group, data = dist.new_group(), me.blank(9)
    group.set_timeout(timedelta(seconds=0.2))
    work = dist.irecv(data, me.previous, group)
    if data.is_cpu:
        work.get_future().then(lambda _: None)
    time.sleep(0.5)
    assert not work.is_completed()
    group.set_timeout(timedelta(seconds=60))
    me.barrier()
    dist.send(me.mine(9), me.next, group)
    work.wait()
    same(data, me.of(me.previous, 9))


@pytest.mark.jobs("cpu2", "cuda2")
@pytest.mark.parametrize("how", ["work", "future", "chain", "all"])
def test_any_wait_for_a_receive_times_out(me: Rank, how: str) -> None:
    group, data = dist.new_group(), me.blank(9)
    group.set_timeout(timedelta(seconds=0.2))
    if me.rank == 0:
        work = dist.irecv(data, 1, group)
        with pytest.raises(RuntimeError, match=r"rank 1 .* has not sent"):
            wait_in_way(how, work)
            data.tolist()
    me.barrier()


@pytest.mark.jobs("cpu2", "cuda2")
@pytest.mark.parametrize("difference", ["shorter", "longer", "dtype"])
def test_a_message_must_be_like_its_tensor(me: Rank, difference: str) -> None:
    counts = {"shorter": (3, 5), "longer": (5, 3), "dtype": (5, 5)}[difference]
    data = torch.ones(counts[me.rank], device=me.device).to(torch.float8_e4m3fnuz)
    if me.rank == 1 and difference == "dtype":
        data = data.view(torch.float8_e5m2fnuz)
    if me.rank == 0:
        dist.send(data, 1)
    else:
        with pytest.raises(wigwag.MismatchError):
            dist.recv(data, 0)
            data.cpu()
    me.barrier()


@pytest.mark.ruins_ranks
@pytest.mark.jobs("cpu3")
def test_a_rank_that_ends_at_once_loses_no_send_and_breaks_no_other(me: Rank) -> None:
    data, pid = me.mine(9), torch.tensor(os.getpid())
    dist.broadcast(pid, 0)
    me.barrier()
    if me.rank == 0:
        dist.send(data, 1)
        me.stop(signal.SIGKILL)
    wait_until(lambda: not os.path.exists(f"/proc/{pid}/fd/0"))
    dist.recv(data, me.rank - 1)
    if me.rank == 1:
        dist.send(data, 2)
        dist.recv(me.blank(1), 2)
    else:
        dist.send(me.mine(1), 1)
    same(data, me.of(0, 9))


@pytest.mark.jobs("cpu2")
@pytest.mark.parametrize("how", ["poll", "future", "result", "callback"])
def test_a_failed_receive_that_was_seen_to_end_is_reported(me: Rank, how: str) -> None:
    group = dist.new_group()
    work = dist.irecv(me.blank(9), 1, group) if me.rank == 0 else None
    me.barrier()
    if work is not None:
        called: list[object] = []
        if how == "callback":
            work.get_future().add_done_callback(called.append)
        waits = {"poll": work.is_completed, "future": work.get_future().done}
        if how == "result":
            waits[how] = work.get_future_result().done
        wait_until(waits.get(how, lambda: called))
        with pytest.raises(wigwag.PeerError, match="left"):
            dist.destroy_process_group(group)
    else:
        dist.destroy_process_group(group)


@pytest.mark.jobs("cuda2")
@pytest.mark.parametrize("count", [0, 9])
def test_a_receive_that_was_waited_for_ends_before_its_group(me: Rank, count: int) -> None:
    group, data = dist.new_group(), me.mine(count)
    if me.rank == 1:
        dist.recv(data, 0, group)
    me.barrier()
    if me.rank == 0:
        torch.cuda._sleep(100_000_000)  # cycles: about 50 ms
        dist.send(data, 1, group)
    dist.destroy_process_group(group)
    same(data, me.of(0, count))


def test_an_unmatched_receive_holds_up_neither_a_barrier_nor_the_end(me: Rank) -> None:
    work = dist.irecv(me.blank(9), me.previous)
    dist.barrier()
    assert work is not None and not work.is_completed()
    me.barrier()
    dist.destroy_process_group()
