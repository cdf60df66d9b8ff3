"""A call reads its inputs as they were when it was made, whatever they share with its outputs."""

import pytest
import torch.distributed as dist
import wigwag
from ranks import Rank, same

PART = 1001


@pytest.mark.parametrize("start", [0, 1, PART])
def test_an_input_may_overlap_the_output(me: Rank, start: int) -> None:
    count, own = me.size * PART, slice(me.rank * PART, (me.rank + 1) * PART)
    part = slice(start, start + PART)

    data = me.mine(count)
    dist.reduce_scatter_tensor(data[part], data)
    same(data[part], me.all(count).sum(0)[own])

    data = me.mine(count)
    dist.all_gather_into_tensor(data, data[part], async_op=True).wait()
    same(data, me.all(count)[:, part].flatten())

    data = me.mine(count)
    dist.scatter(data[part], list(data.chunk(me.size)) if me.rank == 1 else None, 1)
    same(data[part], me.of(1, count)[own])

    data = me.mine(count)
    dist.gather(data[part], list(data.chunk(me.size)) if me.rank == 1 else None, 1)
    same(data, me.all(count)[:, part].flatten() if me.rank == 1 else me.mine(count))

    data = me.mine(count + start)
    dist.all_to_all_single(data[start:], data[:count])
    same(data[start:], me.all(count + start)[:, own].flatten())


def test_a_tensor_may_be_listed_twice(me: Rank) -> None:
    tied, other = me.mine(PART), me.mine(7)
    with dist._coalescing_manager():
        for tensor in (tied, other, tied, tied[5:50]):
            dist.all_reduce(tensor)
    same([tied, other], [me.all(PART).sum(0), me.all(7).sum(0)])


def test_an_input_may_be_an_earlier_output_of_one_coalesced_call(me: Rank) -> None:
    first, second = me.mine(me.size * 4), me.blank(me.size * 4)
    with dist._coalescing_manager():
        dist.all_gather_into_tensor(first, me.mine(4, salt=1))
        dist.all_gather_into_tensor(second, first[:4])
    same([first, second], [me.all(4, salt=1).flatten(), me.all(4).flatten()])


@pytest.mark.parametrize("view", [slice(None), slice(8, None), slice(None, None, 2)])
@pytest.mark.parametrize("left", [0, 64])
def test_a_tensor_whose_storage_was_freed_is_refused(me: Rank, view: slice, left: int) -> None:
    whole = me.mine(64)
    data = whole[view]
    whole.untyped_storage().resize_(left)
    calls = [
        lambda: dist.all_reduce(data),
        lambda: dist.isend(data, me.next),
        lambda: dist.all_gather([data] * me.size, me.mine(len(data))),
    ]
    for call in calls:
        with pytest.raises(wigwag.ArgumentError, match="storage been freed"):
            call()
    dist.barrier()
