"""`wigwag.Communicator`, with ranks that are threads. They finish only if calls release the GIL."""

import array
import ast
import ctypes
import dataclasses
import gc
import os
import re
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import torch
import wigwag
from numpy.testing import assert_array_equal
from wigwag import Communicator, Options, ReduceOp

OPTIONS = Options(timeout=60, network_interface="lo")
Call = Callable[..., Any]


def on_threads(size: int, body: Callable[[int], Any]) -> list[Any]:
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(body, range(size)))


def run_ranks(size: int, body: Callable[[Communicator], Any], **options: Any) -> list[Any]:
    """No rank starts until all are set up, and none leaves until all have finished."""
    store, barrier = wigwag.MemoryStore(), threading.Barrier(size)

    def run(rank: int) -> Any:
        with Communicator(store, rank, size, dataclasses.replace(OPTIONS, **options)) as world:
            barrier.wait(60)
            try:
                return body(world)
            except BaseException as error:
                world.abort(f"the test failed with {error!r}")
                raise
            finally:
                barrier.wait()

    return on_threads(size, run)


def of(rank: int, count: int, dtype: Any = np.float32) -> np.ndarray:
    """Small whole numbers that depend on the rank and the position, so sums are exact."""
    return ((np.arange(count) * (2 * rank + 3) + 7 * rank) % 23).astype(dtype)


def total(size: int, count: int, dtype: Any = np.float32) -> np.ndarray:
    return sum(of(rank, count, np.int64) for rank in range(size)).astype(dtype)


def blank(count: int) -> np.ndarray:
    return np.full(count, -1, np.float32)


class OnlyDLPack:
    """Hides an array's buffer protocol."""

    def __init__(self, inner: np.ndarray, device: int = 1, index: int = 0) -> None:
        self.inner, self.device = inner, (device, index)

    def __dlpack__(self, **options: Any) -> Any:
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream: None = None) -> Any:
        return self.inner.__dlpack__()


@pytest.fixture(params=["blocking", "async"])
def call(request: pytest.FixtureRequest) -> Call:
    def make(world: Communicator, name: str, *args: Any, **kwargs: Any) -> Any:
        if request.param == "blocking":
            return getattr(world, name)(*args, **kwargs)
        started = getattr(world, f"{name}_async")(*args, **kwargs)
        return started.received() if name == "receive" else started.wait()

    return make


@pytest.fixture
def alone() -> Communicator:
    return Communicator(wigwag.MemoryStore(), 0, 1, OPTIONS)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_reducing_collectives(call: Call, transport: str) -> None:
    def body(world: Communicator) -> None:
        rank, counts = world.rank, [5, 0, 1000]
        data, output = of(rank, 1005), blank(1005)
        call(world, "allreduce", data, output, ReduceOp.MAX)
        assert_array_equal(output, np.max([of(r, 1005) for r in range(3)], axis=0))
        call(world, "reduce", data, output if rank == 1 else None, root=1)
        assert rank != 1 or np.array_equal(output, total(3, 1005))
        part = blank(335)
        call(world, "reduce_scatter", data, part)
        assert_array_equal(part, np.split(total(3, 1005), 3)[rank])
        part = blank(counts[rank])
        call(world, "reduce_scatterv", data, np.array(counts), part)
        assert_array_equal(part, np.split(total(3, 1005), [5, 5])[rank])
        assert_array_equal(data, of(rank, 1005))

        call(world, "allreduce", data)
        assert_array_equal(data, total(3, 1005))
        data = of(rank, 7)
        call(world, "reduce", data, 2, ReduceOp.MIN)
        assert_array_equal(
            data, np.min([of(r, 7) for r in range(3)], 0) if rank == 2 else of(rank, 7)
        )
        batch = [of(rank, 3), of(rank, 70_000)]
        call(world, "allreduce_batch", batch)
        assert_array_equal(np.concatenate(batch), np.concatenate([total(3, 3), total(3, 70_000)]))
        replicas = (of(2 * rank, 9), of(2 * rank + 1, 9))
        call(world, "allreduce_replicas", replicas)
        assert_array_equal(replicas, [total(6, 9)] * 2)

    run_ranks(3, body, transport=transport)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_collectives_that_move_data(call: Call, transport: str) -> None:
    def body(world: Communicator) -> None:
        rank, counts = world.rank, [5, 0, 1000]
        even = np.concatenate([of(r, 4) for r in range(3)])
        uneven = np.concatenate([of(r, counts[r]) for r in range(3)])

        def check(name: str, want: np.ndarray | None, before: list[Any], *after: Any) -> None:
            output = None if want is None else blank(len(want))
            call(world, name, *before, output, *after)
            assert_array_equal(output, want, name)

        check("broadcast", of(1, 9), [of(1, 9) if rank == 1 else None], 1)
        check("allgather", even, [of(rank, 4)])
        check("allgatherv", uneven, [of(rank, counts[rank])], counts)
        check("gather", even if rank == 2 else None, [of(rank, 4)], 2)
        check("gatherv", uneven if rank == 1 else None, [of(rank, counts[rank])], counts, 1)
        check("scatter", of(rank, 4), [even if rank == 2 else None], 2)
        check("scatterv", of(rank, counts[rank]), [uneven if rank == 1 else None, counts], 1)
        parts = [np.split(of(r, 12), 3)[rank] for r in range(3)]
        check("alltoall", np.concatenate(parts), [of(rank, 12)])
        parts = [np.split(of(r, 1005), [5, 5])[rank] for r in range(3)]
        check("alltoallv", np.concatenate(parts), [of(rank, 1005), counts], [counts[rank]] * 3)

        data = of(rank, 9)
        call(world, "broadcast", data, root=2)
        assert_array_equal(data, of(2, 9))
        table = blank(12).reshape(3, 4)
        table[rank] = of(rank, 4)
        call(world, "allgather", table)
        assert_array_equal(table.ravel(), even)
        call(world, "barrier")
        assert world.finished_calls() == 12 and "barrier" in world.recent_calls()

    run_ranks(3, body, transport=transport)


@pytest.mark.parametrize(
    ("op", "reference"),
    [
        (ReduceOp.SUM, np.add.reduce),
        (ReduceOp.AVERAGE, lambda all: np.add.reduce(all) // 3),
        (ReduceOp.PRODUCT, np.multiply.reduce),
        (ReduceOp.MIN, np.minimum.reduce),
        (ReduceOp.MAX, np.maximum.reduce),
        (ReduceOp.BIT_AND, np.bitwise_and.reduce),
        (ReduceOp.BIT_OR, np.bitwise_or.reduce),
        (ReduceOp.BIT_XOR, np.bitwise_xor.reduce),
    ],
)
def test_each_operation(op: ReduceOp, reference: Call) -> None:
    def body(world: Communicator) -> None:
        data = of(world.rank, 50, np.int32)
        world.allreduce(data, op=op)
        assert_array_equal(data, reference([of(rank, 50, np.int32) for rank in range(3)]))

    run_ranks(3, body)


def test_a_premultiplied_sum_takes_each_ranks_own_factor() -> None:
    def body(world: Communicator) -> None:
        data = of(world.rank, 50)
        world.allreduce(data, wigwag.Reduction.premultiplied_sum([0.5, 4][world.rank]))
        assert_array_equal(data, of(0, 50) * 0.5 + of(1, 50) * 4)

    run_ranks(2, body)


NUMPY_TYPES = [
    *"?bBhHiIlLqQefdFD",
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
]


def test_each_dtype_is_the_same_type_through_numpy_and_through_dlpack() -> None:
    def body(world: Communicator) -> None:
        for dtype in map(np.dtype, NUMPY_TYPES):
            data = (of(world.rank, 50, np.int64) % 4).astype(dtype)
            tensor = torch.from_numpy(data.view(np.uint8)).view(getattr(torch, dtype.name))
            world.allreduce(tensor if world.rank else data)
            want = (of(0, 50, np.int64) % 4 + of(1, 50, np.int64) % 4).astype(dtype)
            assert data.tobytes() == want.tobytes(), dtype
            assert f"50 {dtype.name.removesuffix('fn')}" in world.recent_calls().splitlines()[-1]

    run_ranks(2, body)


@pytest.mark.parametrize(
    "wrap",
    [
        memoryview,
        OnlyDLPack,
        OldDLPack,
        torch.from_numpy,
        np.ctypeslib.as_ctypes,
        lambda data: data.reshape((1,) * 20 + (6,)),
    ],
)
def test_it_writes_into_the_memory_of_any_array(wrap: Call) -> None:
    def body(world: Communicator) -> None:
        data = of(world.rank, 6)
        world.allreduce(wrap(data))
        assert_array_equal(data, total(2, 6))

    run_ranks(2, body)


def test_it_takes_the_standard_librarys_buffers_and_arrays_of_any_shape() -> None:
    def body(world: Communicator) -> None:
        rank = world.rank
        numbers, scalar, number = (
            array.array("q", [rank, 5]),
            np.array(rank + 2.0),
            ctypes.c_int(rank + 1),
        )
        for data in numbers, scalar, number, np.zeros((0, 3))[:, ::2]:
            world.allreduce(data)
        assert (list(numbers), scalar, number.value) == ([1, 10], 5.0, 3)
        text = bytearray(4)
        world.allgather([b"ab", b"cd"][rank], text)
        assert text == b"abcd"
        records = np.array([(rank, rank + 0.5)] * 2, dtype=[("Odd", "i2"), ("x", "f8")])
        world.broadcast(records, 1)
        assert records.tolist() == [(1, 1.5)] * 2

    run_ranks(2, body)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
def test_a_strided_array_counts_in_c_order_and_its_gaps_stay(call: Call, wrap: Call) -> None:
    def body(world: Communicator) -> None:
        whole = blank(48).reshape(6, 8)
        view = whole[::-2, 1::2] if world.rank else whole[:4, :3].T
        view[:] = of(world.rank, 12).reshape(3, 4)
        call(world, "allreduce", wrap(view))
        assert_array_equal(view.ravel(), total(2, 12))
        view[:] = of(world.rank, 12).reshape(3, 4)
        call(world, "broadcast", wrap(view), 1)
        assert_array_equal(view.ravel(), of(1, 12))
        if world.rank == 0:
            view[:] = of(5, 12).reshape(3, 4)
            call(world, "send", wrap(view), 1)
        else:
            assert call(world, "receive", wrap(view), 0).count == 12
        assert_array_equal(view.ravel(), of(5, 12))
        assert np.count_nonzero(whole == -1) == 36

    run_ranks(2, body)


def test_ranks_send_to_each_other_in_one_call() -> None:
    count = 300_000  # so large that a send waits for its receiver

    def body(world: Communicator) -> None:
        after, before = (world.rank + 1) % 3, (world.rank - 1) % 3
        long, short = blank(count), blank(5)
        sends = [(of(world.rank, count), after), (of(world.rank, 5), before)]
        world.send_receive(sends, [(long, before), (short, after)])
        assert_array_equal(long, of(before, count))
        assert_array_equal(short, of(after, 5))

    run_ranks(3, body)


def test_a_short_message_is_an_error_where_its_count_is_not_returned() -> None:
    def body(world: Communicator) -> None:
        other = 1 - world.rank
        with pytest.raises(wigwag.MismatchError, match=r"expects 5 elements, .* sent 4") as raised:
            world.send_receive([(of(world.rank, 4), other)], [(blank(5), other)])
        assert raised.value.ranks == (other,)

    run_ranks(2, body)


def read_only(data: np.ndarray) -> np.ndarray:
    data.flags.writeable = False
    return data


class OnGpu:
    __cuda_array_interface__ = {"version": 3}  # noqa: RUF012


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (read_only(blank(4)), "is read-only"),
        (OnlyDLPack(read_only(blank(4))), "is read-only"),
        (b"text", "is read-only"),
        (np.float32(1), "is read-only"),
        ([1.0, 2.0], "is of type list"),
        (np.array([None]), "holds Python objects"),
        (np.zeros(2, [("a", "i4"), ("b", "O")]), "holds Python objects"),
        (np.zeros(2, ">f4"), "is big-endian"),
        (np.zeros(2, "M8[s]"), "does not lend its memory: .*dtype 'M'"),
        (torch.ones(2, requires_grad=True), "does not lend its memory: .*detach"),
        (torch.ones(2, dtype=torch.complex64).conj(), "does not lend its memory: .*conjugate"),
        (torch.ones(2, dtype=torch.complex64).conj().imag, "is a negated view"),
        (OnlyDLPack(blank(4), device=2, index=999), "is on GPU 999, but Wigwag cannot use it: ."),
        (OnlyDLPack(blank(4), device=10), "is on a device of DLPack's type 10"),
        (OnGpu(), "is in the memory of a GPU, but has no DLPack"),
        (np.zeros((2,) * 16).T, "is not contiguous, and has more than 15 dimensions"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_unsuitable_array_is_refused_with_the_cause(
    alone: Communicator, call: Call, data: Any, cause: str
) -> None:
    with pytest.raises(wigwag.ArgumentError, match=f"^allreduce on rank 0: `data` {cause}"):
        call(alone, "allreduce", data)
    alone.barrier()


def test_a_union_is_moved_but_not_reduced_as_an_integer(alone: Communicator) -> None:
    class Either(ctypes.Union):
        _fields_ = (("real", ctypes.c_float), ("whole", ctypes.c_int))

    with pytest.raises(wigwag.ArgumentError, match="opaque"):
        alone.allreduce(Either(1.5))
    alone.allgather(Either(1.5), output := Either())
    assert output.real == 1.5


def test_a_read_only_array_may_be_an_input(alone: Communicator) -> None:
    for source in read_only(of(1, 4)), OnlyDLPack(read_only(of(1, 4))):
        output = blank(4)
        alone.allreduce(source, output)
        assert_array_equal(output, of(1, 4))


def test_other_bad_arguments_are_refused_and_the_group_goes_on() -> None:
    def body(world: Communicator) -> None:
        refused: dict[str, Call] = {
            "`output` is not contiguous": lambda: world.allgather(blank(2), blank(8)[::2]),
            "`data` is not contiguous": lambda: world.receive(blank(8)[::2], [0, 1]),
            "3 elements, which do not divide among 2": lambda: world.allgather(blank(3)),
            "`counts` has the negative count -1": lambda: world.allgatherv(
                blank(1), blank(1), [2, -1]
            ),
            "`output` is of type str": lambda: world.allreduce(blank(1), "sum"),
            "float64": lambda: world.allreduce(blank(2), np.zeros(2)),
            "root": lambda: world.broadcast(blank(2), 2),
            "opaque": lambda: world.allreduce(np.zeros(2, "U3")),
            "`timeout` must be a number of seconds": lambda: world.set_timeout(float("nan")),
        }
        for cause, attempt in refused.items():
            with pytest.raises(wigwag.ArgumentError, match=cause):
                attempt()
        with pytest.raises(TypeError, match="ReduceOp"):
            world.allreduce(blank(2), op=3)
        data = of(world.rank, 5)
        world.allreduce(data)
        assert_array_equal(data, total(2, 5))

    run_ranks(2, body)


def test_messages_match_by_source_and_tag(call: Call) -> None:
    def body(world: Communicator) -> None:
        if world.rank > 0:
            call(world, "send", of(world.rank, 3), 0, tag=world.rank)
            call(world, "send", of(world.rank, 300_000), destination=0)
            return
        data = blank(5)
        for source, tag in (wigwag.ANY_SOURCE, 2), ([1, 2], 1):
            received = call(world, "receive", data, source, tag)
            assert (received.source, received.count) == (tag, 3)
            assert_array_equal(data, [*of(tag, 3), -1, -1])
        for source in 2, 1:
            data = blank(300_000)
            call(world, "receive", data, source)
            assert_array_equal(data, of(source, 300_000))

    run_ranks(3, body)


def test_a_request_keeps_its_arrays_until_the_call_has_ended() -> None:
    has_looked = threading.Event()

    def body(world: Communicator) -> None:
        data, output = of(world.rank, 9), blank(9)
        if world.rank == 1:
            has_looked.wait()
            return world.allreduce(data)
        try:
            alive = weakref.ref(data)
            request = world.allreduce_async(data, output)
            del data
            assert not request.is_done() and not request.wait_for(timedelta(milliseconds=1))
            assert alive() is not None
        finally:
            has_looked.set()
        assert request.wait_for(float("inf")) and request.is_done()
        assert alive() is None
        return assert_array_equal(output, total(2, 9))

    run_ranks(2, body)


def test_a_dropped_send_goes_on_and_a_dropped_receive_is_withdrawn() -> None:
    def body(world: Communicator) -> None:
        other, unused, data = 1 - world.rank, blank(1 << 20), blank(1 << 20)
        world.receive_async(unused, other)
        world.barrier()
        world.send_async(of(world.rank, 1 << 20), other)
        gc.collect()
        world.receive(data, other)
        assert_array_equal(data, of(other, 1 << 20))
        assert_array_equal(unused, blank(1 << 20))

    run_ranks(2, body)


def test_the_arrays_of_dropped_requests_do_not_pile_up(alone: Communicator) -> None:
    arrays = []
    for _ in range(100):
        data = blank(1)
        arrays.append(weakref.ref(data))
        alone.allreduce_async(data)
        alone.barrier()
    assert sum(array() is not None for array in arrays) <= 3


def test_closing_finishes_the_calls_in_flight_and_refuses_later_ones() -> None:
    def body(world: Communicator) -> None:
        data = of(world.rank, 100_000)
        request = world.allreduce_async(data)
        world.close()
        assert request.is_done()
        assert_array_equal(data, total(2, 100_000))
        with pytest.raises(wigwag.ArgumentError, match="the communicator is closed"):
            world.barrier()
        assert repr(world) == f"<wigwag.Communicator, rank {world.rank} of 2, closed>"

    run_ranks(2, body)


def test_an_exception_in_a_with_block_does_not_wait_for_calls_in_flight() -> None:
    has_left = threading.Event()

    def body(world: Communicator) -> None:
        if world.rank == 0:
            with pytest.raises(KeyError), world:
                world.barrier_async()
                raise KeyError("oops")
            return has_left.set()
        has_left.wait()
        with pytest.raises(wigwag.AbortError, match=r"it raised KeyError\('oops'\)"):
            world.receive(blank(1), 0)
        return None

    run_ranks(2, body)


def test_a_successful_exit_from_a_with_block_finishes_the_calls_in_flight() -> None:
    is_leaving = threading.Event()

    def body(world: Communicator) -> None:
        data = of(world.rank, 5)
        if world.rank == 0:
            with pytest.raises(SystemExit), world:
                world.allreduce_async(data)
                is_leaving.set()
                sys.exit(0)
        else:
            is_leaving.wait()
            world.allreduce(data)
        assert_array_equal(data, total(2, 5))

    run_ranks(2, body)


@pytest.mark.parametrize("how", ["abort", "exception"])
def test_a_call_that_another_thread_is_in_can_be_ended_despite_a_close(how: str) -> None:
    def body(world: Communicator) -> None:
        if world.rank == 1:
            return
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(world.barrier)
            while "barrier" not in world.recent_calls():
                os.sched_yield()
            if how == "abort":
                world.close()
                world.abort("oops")
            else:
                with pytest.raises(KeyError), world:
                    raise KeyError("oops")
            with pytest.raises(wigwag.AbortError, match="oops"):
                waiting.result()

    run_ranks(2, body)


def test_groups() -> None:
    def body(world: Communicator) -> None:
        group = world.split(None if world.rank == 1 else 7, key=-world.rank)
        if world.rank == 1:
            assert group is None
        else:
            ranks = np.zeros(2, np.int64)
            group.allgather(np.array([world.rank]), ranks)
            assert (group.size, list(ranks)) == (2, [2, 0])
        if world.rank > 0:
            pair, data = world.subgroup([2, 1]), of(world.rank, 5)
            pair.broadcast(data, 0)
            assert_array_equal(data, of(2, 5))

    run_ranks(3, body)


def test_a_group_grows_through_a_tcp_store() -> None:
    server = wigwag.TcpStore("127.0.0.1", 0, is_server=True, options=OPTIONS)
    first = wigwag.MemoryStore()

    def body(rank: int) -> None:
        store = wigwag.PrefixStore(
            "job", wigwag.TcpStore("127.0.0.1", server.port, options=OPTIONS)
        )
        if rank < 2:
            world = Communicator(first, rank, 2, OPTIONS).grow(store, 1)
        else:
            world = Communicator.join(store, OPTIONS)
        data = of(world.rank, 5)
        world.allreduce(data)
        assert (world.rank, world.size) == (rank, 3)
        assert_array_equal(data, total(3, 5))

    on_threads(3, body)


def test_a_mismatch_names_the_rank_and_shrink_recovers(call: Call) -> None:
    finished_the_first = threading.Barrier(3)

    def body(world: Communicator) -> None:
        world.barrier()
        finished_the_first.wait(60)
        with pytest.raises(wigwag.MismatchError, match="rank 2") as raised:
            call(world, "allreduce", blank(5 if world.rank == 2 else 4))
        assert raised.value.ranks == (2,)
        with pytest.raises(wigwag.MismatchError):
            world.check()
        with world.shrink() as survivors:
            data = of(survivors.rank, 5)
            survivors.allreduce(data)
            assert_array_equal(data, total(3, 5))
            assert survivors.finished_before_shrink() == 1

    run_ranks(3, body)


def test_polling_a_failed_call_raises_its_error() -> None:
    def body(world: Communicator) -> None:
        with pytest.raises(wigwag.MismatchError):
            request = world.allreduce_async(blank(4 + world.rank))
            while not request.is_done():
                pass

    run_ranks(2, body)


@pytest.mark.parametrize("whose", ["the group's", "the call's"])
def test_a_timeout_names_the_rank_that_is_late(whose: str) -> None:
    def body(world: Communicator) -> None:
        if world.rank == 1:
            return
        with pytest.raises(wigwag.TimeoutError) as raised:
            request = world.barrier_async()
            (world if whose == "the group's" else request).set_timeout(0.05)
            request.wait()
        assert raised.value.ranks == (1,) and "for 0.05 s" in str(raised.value)

    run_ranks(2, body)


def test_errors_give_the_groups_name_global_ranks_and_the_timeouts_setting() -> None:
    def body(world: Communicator) -> Communicator | None:
        if world.rank == 0:
            return None
        pair = world.subgroup([1, 2])
        assert (pair.rank, pair.global_rank) == (world.rank - 1, world.rank)
        pair.set_name("tensor")
        with pytest.raises(wigwag.ArgumentError, match=f"on rank {world.rank}: `data` is read-"):
            pair.allreduce(b"text")
        if world.rank == 1:
            pair.set_timeout(0.05)
            text = 'on rank 1 in group "tensor" [1, 2]: nothing moved for 0.05 s (Options.timeout)'
            with pytest.raises(wigwag.TimeoutError, match=re.escape(text)) as raised:
                pair.barrier()
            assert raised.value.ranks == (1,) and "rank 2" in str(raised.value)
            pair.close()
            with pytest.raises(wigwag.ArgumentError, match=r"on rank 1: .* closed"):
                pair.barrier()
        return pair  # so that rank 2 stays in it

    run_ranks(3, body, stall_warning=0)


def test_an_abort_ends_the_wait_of_another_rank() -> None:
    def body(world: Communicator) -> None:
        if world.rank == 1:
            world.abort("the disk is full")
        with pytest.raises(wigwag.AbortError, match="the disk is full"):
            world.barrier()

    run_ranks(2, body)


def test_ranks_meet_through_an_exchange_whose_exception_comes_out() -> None:
    parts, barrier = [b"", b""], threading.Barrier(2)

    def body(rank: int) -> None:
        def exchange(own: bytes) -> list[bytes]:
            parts[rank] = own
            barrier.wait()
            everyone = list(parts)
            barrier.wait()
            return everyone

        data = of(rank, 5)
        Communicator.from_exchange(exchange, rank, 2, OPTIONS).allreduce(data)
        assert_array_equal(data, total(2, 5))

    on_threads(2, body)
    with pytest.raises(ZeroDivisionError):
        Communicator.from_exchange(lambda own: 1 / 0, 0, 2, OPTIONS)
    with pytest.raises(wigwag.ArgumentError, match="must return a list of bytes"):
        Communicator.from_exchange(lambda own: ["a", "b"], 0, 2, OPTIONS)


def test_stores_keep_bytes_and_one_that_is_not_there_is_a_setup_error(tmp_path: Path) -> None:
    wigwag.PrefixStore("job", wigwag.FileStore(tmp_path)).set("key", b"\0\xff")
    store = wigwag.FileStore(str(tmp_path))
    assert (store.get("job/key"), store.get("key")) == (b"\0\xff", None)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        for kind in wigwag.TcpStore, wigwag.RedisStore:
            with pytest.raises(wigwag.SetupError):
                kind(*not_listening.getsockname(), options=Options(timeout=0.05))


def test_a_registration_keeps_its_array(alone: Communicator) -> None:
    data = bytearray(4096)
    registration = alone.register_buffer(data)
    with pytest.raises(BufferError):
        data.clear()
    del registration
    data.clear()


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Options)])
def test_every_option_is_read_and_checked(field: str) -> None:
    with pytest.raises(wigwag.ArgumentError, match=f"`{field}` must be"):
        Communicator(wigwag.MemoryStore(), 0, 1, Options(**{field: object()}))


def test_options_replace_their_variables(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("WIGWAG_TIMEOUT", "0.07")
    for options, seconds in (Options(), "0.07 s"), (Options(timeout=0.05), "0.05 s"):
        with pytest.raises(wigwag.SetupError, match=seconds):
            Communicator(wigwag.MemoryStore(), 0, 2, options)
    with pytest.raises(wigwag.ArgumentError, match="one of auto, shm, tcp, verbs, but is 'udp'"):
        Communicator(wigwag.MemoryStore(), 0, 1, Options(transport="udp"))


def test_the_stub_has_the_modules_names_and_parameters() -> None:
    stub = ast.parse(Path(wigwag.__file__).with_name("_core.pyi").read_text())
    classes = [n for n in stub.body if isinstance(n, ast.ClassDef) and not n.name.startswith("_")]
    public = {name for name in vars(wigwag._core) if not name.startswith("_")}
    functions = {n.name for n in stub.body if isinstance(n, ast.FunctionDef) and n.name[0] != "_"}
    declared = {"ANY_SOURCE", *functions, *(node.name for node in classes)}
    assert declared == public <= {*wigwag.__all__}
    for node in classes:
        members = vars(getattr(wigwag, node.name))
        stubs = [n for n in node.body if isinstance(n, ast.FunctionDef) and n.name[0] != "_"]
        values = [n.targets[0].id for n in node.body if isinstance(n, ast.Assign)]
        assert {*values, *(n.name for n in stubs)} == {n for n in members if n[0] != "_"}
        for function in stubs:
            if not isinstance(member := members[function.name], property):
                forms = [form[0].split(" -> ")[0] for form in member.__nb_signature__]
                names = [[*re.findall(r"[(,] ?(\w+)(?=[:,)])", form)] for form in forms]
                parameters = [*function.args.args, *function.args.kwonlyargs]
                assert [a.arg for a in parameters] in names, function.name


@pytest.mark.parametrize("wrong", ["destination", "any_destination", "source", "array"])
def test_a_send_receive_that_is_refused_has_started_nothing(wrong: str) -> None:
    def body(world: Communicator) -> None:
        other, early, got = 1 - world.rank, blank(4), blank(4)
        sends, receives = [(blank(4), other)], [(early, other)]
        if wrong == "source":
            receives.append((blank(4), 9))
        elif wrong == "array":
            sends.append((np.zeros(4, []), other))
        else:
            sends.append((blank(4), 9 if wrong == "destination" else wigwag.ANY_SOURCE))
        world.send(of(world.rank, 4), other)
        world.send(b"", other, tag=1)
        world.receive(bytearray(), other, tag=1)  # so the first message has arrived
        with pytest.raises(wigwag.ArgumentError):
            world.send_receive(sends, receives)
        assert_array_equal(early, blank(4))
        world.send(of(world.rank, 4) + 1, other)
        for step in range(2):
            world.receive(got, other)
            assert_array_equal(got, of(other, 4) + step)

    run_ranks(2, body)


def count_shared_buffers() -> int:
    return Path("/proc/self/maps").read_text().count("memfd:wigwag-")


@pytest.mark.parametrize("dtype", [np.float32, "int64", ml_dtypes.bfloat16])
def test_shared_arrays_are_summed_in_place_and_live_as_long_as_their_views(dtype: Any) -> None:
    def body(world: Communicator) -> np.ndarray:
        rows = wigwag.shared_zeros((3, 100_000), dtype)
        assert rows.dtype == dtype and not rows.any()
        rows[1] = of(world.rank, 100_000, dtype)
        world.allreduce(rows[1])
        return rows[1]

    rows = run_ranks(3, body)
    gc.collect()
    assert count_shared_buffers() == 3
    assert_array_equal(rows, [total(3, 100_000, dtype)] * 3)
    del rows
    assert count_shared_buffers() == 0


def test_shared_zeros_takes_any_shape_and_refuses_what_cannot_be() -> None:
    for dtype in (np.float64, torch.float64):
        for shape, wanted in ((5, (5,)), ((), ()), ([2, 0], (2, 0)), (np.int64(3), (3,))):
            assert wigwag.shared_zeros(shape, dtype).shape == wanted
        with pytest.raises(wigwag.ArgumentError, match="no array has the shape"):
            wigwag.shared_zeros((-1, -1), dtype)
        with pytest.raises(wigwag.ResourceError, match="this machine has less"):
            wigwag.shared_zeros(1 << 50, dtype)
    for dtype in (object, torch.qint8):
        with pytest.raises(wigwag.ArgumentError, match="cannot lie in shared memory"):
            wigwag.shared_zeros(3, dtype)
