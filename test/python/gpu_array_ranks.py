"""One rank of test_gpu_arrays.py. Its arguments are a folder, its rank, the size and a scenario."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cupy as cp
import numpy as np
import pytest
import wigwag
from numpy.testing import assert_array_equal
from wigwag import ArgumentError, Communicator, MismatchError, ReduceOp

FOLDER, RANK, SIZE = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
RANKS = range(SIZE)
OPTIONS = wigwag.Options(timeout=60)
LARGE = 5_000_003  # more than a slot
Call = Callable[..., Any]


def on_host(rank: int, count: int) -> np.ndarray:
    return ((np.arange(count) * (2 * rank + 3) + 7 * rank) % 23).astype(np.float32)


def own(count: int) -> Any:
    return cp.asarray(on_host(RANK, count))


def total(count: int, ranks: Any = RANKS) -> np.ndarray:
    return sum(on_host(rank, count) for rank in ranks)


def blank(count: int) -> Any:
    return cp.full(count, -1, np.float32)


def same(got: Any, want: np.ndarray) -> None:
    assert_array_equal(got.get(), want)


def check_sum(world: Communicator, ranks: Any = RANKS) -> None:
    world.allreduce(data := own(1001))
    same(data, total(1001, ranks))


def await_file(name: str) -> None:
    deadline = time.monotonic() + 60
    while not (FOLDER / name).exists():
        assert time.monotonic() < deadline, f"no rank has made {name}"
        time.sleep(0.001)


def meet(name: str) -> None:
    """No collective, so it works in a group that has failed."""
    (FOLDER / f"{name}{RANK}").touch()
    for rank in RANKS:
        await_file(f"{name}{rank}")


def both_forms(world: Communicator) -> Iterator[Call]:
    def in_two_steps(name: str, *args: Any) -> Any:
        return getattr(world, f"{name}_async")(*args).received()

    yield lambda name, *args: getattr(world, name)(*args)
    yield in_two_steps


def collectives(world: Communicator) -> None:
    counts, root = [5 * rank + 2 for rank in RANKS], SIZE - 1
    start, n, whole = sum(counts[:RANK]), counts[RANK], sum(counts)
    mine, even = slice(start, start + n), slice(7 * RANK, 7 * RANK + 7)
    gathered = np.concatenate([on_host(rank, 7) for rank in RANKS])
    uneven = np.concatenate([on_host(rank, counts[rank]) for rank in RANKS])

    def at_root(data: Any) -> Any:
        return data if root == RANK else None

    for call in both_forms(world):
        for count in (0, 1, LARGE):
            call("allreduce", data := own(count))
            same(data, total(count))
        call("allreduce", own(9), out := blank(9), ReduceOp.MAX)
        same(out, np.max([on_host(rank, 9) for rank in RANKS], axis=0))
        for dtype in (np.int8, np.int64, np.float16, np.float64, np.complex64):
            call("allreduce", data := cp.asarray(on_host(RANK, 9).astype(dtype)))
            same(data, total(9).astype(dtype))
        call("allreduce_batch", batch := [own(3), own(70_000)])
        same(cp.concatenate(batch), np.concatenate([total(3), total(70_000)]))
        call("allreduce_replicas", replicas := [own(9), 2 * own(9)])
        same(cp.stack(replicas), np.stack([3 * total(9)] * 2))
        call("broadcast", data := own(9), root)
        same(data, on_host(root, 9))
        call("broadcast", at_root(own(9)), out := blank(9), root)
        same(out, on_host(root, 9))
        call("reduce_scatter", own(7 * SIZE), out := blank(7))
        same(out, total(7 * SIZE)[even])
        call("reduce_scatterv", own(whole), counts, out := blank(n))
        same(out, total(whole)[mine])
        call("allgather", own(7), out := blank(7 * SIZE))
        same(out, gathered)
        call("allgather", data := cp.concatenate([own(7)] * SIZE))
        same(data, gathered)
        call("allgatherv", own(n), out := blank(whole), counts)
        same(out, uneven)
        call("scatter", at_root(own(7 * SIZE)), out := blank(7), root)
        same(out, on_host(root, 7 * SIZE)[even])
        call("scatterv", at_root(own(whole)), counts, out := blank(n), root)
        same(out, on_host(root, whole)[mine])
        call("alltoall", own(7 * SIZE), out := blank(7 * SIZE))
        same(out, np.concatenate([on_host(rank, 7 * SIZE)[even] for rank in RANKS]))
        call("alltoallv", own(whole), counts, out := blank(n * SIZE), [n] * SIZE)
        same(out, np.concatenate([on_host(rank, whole)[mine] for rank in RANKS]))
        call("reduce", own(9), at_root(reduced := blank(9)), root)
        call("gather", own(7), at_root(out := blank(7 * SIZE)), root)
        call("gatherv", own(n), at_root(parts := blank(whole)), counts, root)
        if root == RANK:
            same(cp.concatenate([reduced, out, parts]), np.hstack([total(9), gathered, uneven]))
        call("allreduce", host := on_host(RANK, 9))
        assert_array_equal(host, total(9))
        for view in (np.s_[:, ::2], np.s_[::-1, 1:]):
            data, want = own(24).reshape(4, 6), on_host(RANK, 24).reshape(4, 6)
            call("allreduce", data[view])
            want[view] = total(24).reshape(4, 6)[view]
            same(data, want)


def messages(world: Communicator) -> None:
    after, before = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    world.send_receive([(own(LARGE), after)], [(out := blank(LARGE), before)])  # it connects
    same(out, on_host(before, LARGE))
    for call in both_forms(world):
        if RANK == 0:
            call("send", own(9), 1)
            call("send", own(18)[::2], 1)
        if RANK == 1:
            received = call("receive", (out := blank(18))[1::2], 0)
            assert (received.source, received.count) == (0, 9)
            call("receive", dense := blank(9), 0)
            same(out, np.stack([np.full(9, -1), on_host(0, 9)], axis=1).ravel())
            same(dense, on_host(0, 18)[::2])
    check_sum(world)


def streams(world: Communicator) -> None:
    """The input is written by a slow kernel, and the output is read on another stream."""
    slow_copy = cp.ElementwiseKernel(
        "T x", "T y", "for (auto t = clock64(); clock64() - t < 100000000;) {} y = x", "slow_copy"
    )
    check_sum(world)
    for stream in (cp.cuda.Stream.null, cp.cuda.Stream.ptds, cp.cuda.Stream(non_blocking=True)):
        for call in both_forms(world):
            source, data = own(9), blank(9)
            cp.cuda.Device().synchronize()
            with stream:
                slow_copy(source, data)
                call("allreduce", data)
            with cp.cuda.Stream(non_blocking=True):
                same(data, total(9))


def requests(world: Communicator) -> None:
    check_sum(world)
    batch, dropped = [own(count) for count in range(1, 21)], own(1 << 18)
    if RANK != 0:
        await_file("started")
    pending = [world.allreduce_async(data) for data in batch]
    used = cp.get_default_memory_pool().used_bytes()
    world.allreduce_async(dropped)
    del dropped
    gc.collect()
    if RANK == 0:
        assert cp.get_default_memory_pool().used_bytes() == used
        assert not pending[0].is_done() and not pending[-1].wait_for(0.01)
        (FOLDER / "started").touch()
    world.close()
    for request, data in zip(pending, batch, strict=True):
        assert request.is_done()
        same(data, total(data.size))


def refusals(world: Communicator) -> None:
    for call in both_forms(world):
        for cause, name, *args in [
            ("`output` is on the host, but", "allreduce", own(4), on_host(0, 4)),
            ("`output` is on a GPU, but", "allreduce", on_host(0, 4), own(4)),
            ("`input` is not contiguous", "allreduce", own(8)[::2], own(4)),
            ("`tag` must be 0", "send", own(4), 0, 5),
            ("`source` must be one rank", "receive", own(4), wigwag.ANY_SOURCE),
            ("the peer is 99", "send", own(4), 99),
            ("root", "broadcast", own(4), 99),
            ("one type", "allreduce_replicas", [own(4), own(4).view(np.int32)]),
            ("`data` is on GPU 999, but this communicator uses GPU 0", "allreduce", Elsewhere()),
        ]:
            with pytest.raises(ArgumentError, match=cause):
                call(name, *args)
    with pytest.raises(ArgumentError, match="must be on the host"):
        world.register_buffer(own(4))
    with pytest.raises(ArgumentError, match="has had no GPU arrays"):
        world.finished_calls()
    check_sum(world)


class Elsewhere:
    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, 999


def capture(world: Communicator) -> None:
    check_sum(world)
    data = own(4)
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(ArgumentError, match="cannot be captured"):
            world.allreduce(data)
        with contextlib.suppress(cp.cuda.runtime.CUDARuntimeError):
            stream.end_capture()
    check_sum(world)


def other_libraries(world: Communicator) -> None:
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.tensor(on_host(RANK, 9), device="cuda").bfloat16()
        world.allreduce(tensor)
        assert_array_equal(tensor.float().cpu(), total(9))
    with cp.cuda.using_allocator(cp.cuda.malloc_managed):
        check_sum(world)


def mismatches(world: Communicator) -> None:
    """Each is an error at once. A wait would end in a TimeoutError."""
    for is_connected in (False, True):
        for is_message in (False, True):
            group = world.subgroup(list(RANKS))
            if is_connected:
                check_sum(group)
            meet(f"ready{is_connected}{is_message}")
            data = own(4) if RANK == 0 else on_host(RANK, 4)
            with pytest.raises(MismatchError, match="GPU array"):
                if not is_message:
                    group.allreduce(data)
                group.send(data, 1) if RANK == 0 else group.receive(data, 0)
            meet(f"raised{is_connected}{is_message}")
    check_sum(group := world.subgroup(list(RANKS)))
    meet("ready for another type")
    with pytest.raises(MismatchError):
        group.send(own(4), 1) if RANK == 0 else group.receive(own(4).view(np.int32), 0)
        assert RANK == 0, "a message of another type was received"
        group.barrier()
    meet("raised for another type")
    for call in both_forms(group := world.subgroup(list(RANKS))):
        with pytest.raises(MismatchError):
            call("allreduce", own(4 + RANK))
    for later in (group.check, group.barrier):
        with pytest.raises(MismatchError):
            later()
    check_sum(world)


def groups_and_a_death(world: Communicator) -> None:
    check_sum(world)
    check_sum(world.split(RANK % 2), RANKS[RANK % 2 :: 2])
    meet("done")
    if RANK == 0:
        os._exit(0)
    with pytest.raises(wigwag.PeerError) as caught:
        world.allreduce(own(LARGE))
    assert caught.value.ranks == (0,)
    survivors = world.shrink()
    check_sum(survivors, RANKS[1:])
    with pytest.raises(ArgumentError, match="has had no GPU arrays"):
        survivors.finished_before_shrink()


def growth(world: Communicator) -> None:
    store = wigwag.FileStore(FOLDER / "grow")
    members = world.split(0 if RANK < SIZE - 1 else None)
    if members is None:
        check_sum(Communicator.join(store, OPTIONS))
        return
    request = members.allreduce_async(data := own(9))
    check_sum(members.grow(store, 1))
    request.wait()
    same(data, total(9, RANKS[:-1]))


def interrupt(world: Communicator) -> None:
    check_sum(world)
    meet("connected")
    if RANK == 0:
        request = world.allreduce_async(own(9))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            # With no switch of threads, the signal comes only once `wait` has released the GIL.
            sys.setswitchinterval(1000)
            ready = threading.Event()
            threading.Thread(
                target=lambda: ready.wait() and os.kill(os.getpid(), signal.SIGINT)
            ).start()
            ready.set()
            request.wait()
    meet("interrupted")
    with pytest.raises(wigwag.AbortError, match="interrupted"):
        world.allreduce(own(9))


def unseen_error(world: Communicator) -> None:
    check_sum(world)
    meet("connected")
    world.allreduce_async(own(4 + RANK))


if __name__ == "__main__":
    with Communicator(wigwag.FileStore(FOLDER / "store"), RANK, SIZE, OPTIONS) as communicator:
        globals()[sys.argv[4]](communicator)
