"""Processes that run a test's body as the ranks of a job."""

import faulthandler
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

GROUP_TIMEOUT = timedelta(seconds=60)  # of a group, unless a test sets its own
LIMIT_SECONDS = 240  # of a test
OUT_OF_TIME = signal.SIGUSR2  # has a rank print its stacks, and end

# Ranks are forked from a process that has done the slow imports, and has never touched CUDA.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp", "pytest"])


@dataclass
class Rank:
    """What a test's body knows about its own process. The default group is set up for it."""

    rank: int
    size: int
    device: torch.device
    folder: Path  # shared by the ranks, and empty at first
    _barrier: Barrier
    _parent: Connection

    @property
    def ranks(self) -> range:
        return range(self.size)

    @property
    def next(self) -> int:
        return (self.rank + 1) % self.size

    @property
    def previous(self) -> int:
        return (self.rank - 1) % self.size

    @property
    def group(self) -> Any:
        return dist.group.WORLD

    @property
    def uses_nccl(self) -> bool:
        return os.environ.get("WIGWAG_CUDA_PATH") == "nccl"

    def of(self, rank: int, *shape: int, salt: int = 0) -> torch.Tensor:
        """Small whole numbers that depend on the rank and the position, so sums are exact."""
        position = torch.arange(math.prod(shape), device=self.device).reshape(shape)
        return ((position * (2 * rank + 3) + 7 * rank + 11 * salt) % 101).float()

    def mine(self, *shape: int, salt: int = 0) -> torch.Tensor:
        return self.of(self.rank, *shape, salt=salt)

    def all(self, *shape: int, salt: int = 0) -> torch.Tensor:
        """Every rank's `mine`, stacked."""
        return torch.stack([self.of(rank, *shape, salt=salt) for rank in self.ranks])

    def blank(self, *shape: int) -> torch.Tensor:
        return torch.full(shape, -1.0, device=self.device)

    def barrier(self) -> None:
        """A barrier that does not go through the backend."""
        self._barrier.wait(LIMIT_SECONDS)

    def start_group(self, name: str, backend: str = "wigwag", **options: Any) -> None:
        """Replaces the default group."""
        if dist.is_initialized():
            dist.destroy_process_group()
        if "store" not in options:
            options["store"] = dist.FileStore(str(self.folder / f"store-{name}"), self.size)
        options.setdefault("timeout", GROUP_TIMEOUT)
        dist.init_process_group(backend, rank=self.rank, world_size=self.size, **options)

    def stop(self, how: signal.Signals) -> NoReturn:
        """Passes the test on this rank, and then kills or freezes it."""
        self._parent.send(None)
        os.kill(os.getpid(), how)
        raise AssertionError("this rank was woken")


def same(got: Any, want: Any, tolerance: float = 0) -> None:
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def wait_until(is_met: Callable[[], object]) -> None:
    """The test's own limit ends a wait for what never comes."""
    while not is_met():
        time.sleep(0.001)


def wait_in_way(how: str, work: Any) -> None:
    {
        "work": work.wait,
        "future": lambda: work.get_future().wait(),
        "chain": lambda: work.get_future().then(lambda done: done.value()).wait(),
        "all": lambda: torch.futures.wait_all([work.get_future()]),
    }[how]()


def count_held() -> tuple[int, int]:
    """This process's descriptors and threads."""
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def check_held_falls_to(before: tuple[int, int]) -> None:
    """The library's own threads close what a group has left, and so some time after its end."""
    deadline = time.monotonic() + 30
    while (after := count_held())[0] > before[0] or after[1] > before[1]:
        assert time.monotonic() < deadline, (before, after)
        time.sleep(0.001)


@contextmanager
def once_it_waits(action: Callable[[], object]) -> Iterator[None]:
    """Runs `action` on another thread, but not before the block releases the GIL."""
    may_run, interval = threading.Event(), sys.getswitchinterval()
    thread = threading.Thread(target=lambda: (may_run.wait(), action()), daemon=True)
    sys.setswitchinterval(1000)
    thread.start()
    try:
        may_run.set()
        yield
    finally:
        sys.setswitchinterval(interval)
    thread.join()


def has_ended(future: Any) -> bool:
    """Unlike `done()`, this does not tell the backend that the program has seen it."""
    return torch._C.Future.done(future)


def _path_without_nccl() -> str:
    return os.environ.get("WIGWAG_CUDA_PATH", "auto" if torch.cuda.device_count() == 1 else "host")


def _serve(rank: int, size: int, device_type: str, barrier: Barrier, parent: Connection) -> None:
    """Runs each function that the parent sends, and answers with a traceback or None."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.register(OUT_OF_TIME, chain=True)
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if device_type == "nccl" and size > torch.cuda.device_count():
        # NCCL takes two ranks on one GPU only if it believes them to be on different hosts.
        os.environ.update(WIGWAG_GPU_ID=str(rank), NCCL_HOSTID=str(rank))
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if device_type != "cpu":
        os.environ["WIGWAG_CUDA_PATH"] = "nccl" if device_type == "nccl" else _path_without_nccl()
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    while True:
        body, folder, arguments = parent.recv()
        try:
            body(Rank(rank, size, device, folder, barrier, parent), **arguments)
            parent.send(None)
        except BaseException:
            parent.send(traceback.format_exc())


def _start_group(me: Rank) -> None:
    me.start_group("default")


def _destroy_group(me: Rank) -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class Job:
    """Rank processes that serve one test after another."""

    def __init__(self, device_type: str, size: int) -> None:
        self._barrier = _processes.Barrier(size)
        self._pipes, self._ranks = [], []
        for rank in range(size):
            ours, theirs = _processes.Pipe()
            process = _processes.Process(
                target=_serve, args=(rank, size, device_type, self._barrier, theirs), daemon=True
            )
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._ranks.append(process)

    def run(
        self, body: Callable[..., object], folder: Path, arguments: dict[str, Any], last: bool
    ) -> None:
        """Runs `body` in a new group. No rank leaves the group until all have finished."""
        self._on_all(_start_group, folder, {})
        self._on_all(body, folder, arguments)
        if not last:
            self._on_all(_destroy_group, folder, {})

    def kill(self) -> None:
        for process in self._ranks:
            process.kill()
            process.join()

    def _on_all(self, body: Callable[..., object], folder: Path, arguments: dict[str, Any]) -> None:
        for pipe in self._pipes:
            pipe.send((body, folder, arguments))
        waiting = dict(enumerate(self._pipes))
        deadline = time.monotonic() + LIMIT_SECONDS
        while waiting:
            ready = multiprocessing.connection.wait(waiting.values(), deadline - time.monotonic())
            if not ready:
                for rank in waiting:
                    os.kill(self._ranks[rank].pid, OUT_OF_TIME)
                    self._ranks[rank].join(10)
                raise AssertionError(f"ranks {list(waiting)} hang in {body.__name__}")
            for rank in [rank for rank, pipe in waiting.items() if pipe in ready]:
                try:
                    failure = waiting.pop(rank).recv()
                except EOFError:
                    self._ranks[rank].join()
                    failure = f"it died with status {self._ranks[rank].exitcode}"
                if failure:
                    raise AssertionError(f"rank {rank} failed in {body.__name__}:\n{failure}")
