"""Sends and receives."""

from typing import Any

import pytest
import torch
import torch.distributed as dist
from ranks import Rank, same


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
    me.meet()


def test_a_send_goes_on_when_its_work_and_tensor_are_dropped(me: Rank) -> None:
    count = 1_000_000
    dist.isend(me.mine(count), me.next)
    torch.zeros(count, device=me.device)  # would take the tensor's memory if that were free
    me.meet()
    received = me.blank(count)
    dist.recv(received, me.previous)
    same(received, me.of(me.previous, count))


def test_an_unmatched_receive_holds_up_neither_a_barrier_nor_the_end(me: Rank) -> None:
    work = dist.irecv(me.blank(9), me.previous)
    dist.barrier()
    assert work is not None and not work.is_completed()
    me.meet()
    dist.destroy_process_group()
