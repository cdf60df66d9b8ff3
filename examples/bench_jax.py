#!/usr/bin/env python3
"""Times JAX's psum on Wigwag and on Gloo, taking turns.

    python examples/bench_jax.py [--ranks 2] [--sizes 8 4194304]

It starts its own processes, one set for each library, sums float32, and checks the sums. It prints
the median microseconds of a psum on the slowest rank, measured in two ways: `call` runs a jitted
psum from Python and waits for it, and `loop` runs many inside one jitted loop.
"""

import argparse
import contextlib
import functools
import multiprocessing
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
import wigwag.jax

SIZES = (8, 1 << 10, 64 << 10, 4 << 20)
LIBRARIES = ("wigwag", "gloo")
TURNS = 9
TURN_SECONDS = 0.1


def start(library: str, port: int, rank: int, ranks: int) -> None:
    if library == "wigwag":
        wigwag.jax.enable()
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        ranks,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )


@functools.cache
def workload(size: int, way: str) -> Callable[[int], None]:
    """A function that makes so many psums of `size` bytes."""
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("ranks",))
    spec, whole = jax.sharding.PartitionSpec("ranks"), jax.sharding.PartitionSpec()
    sharding = jax.sharding.NamedSharding(mesh, spec)
    shard_map = functools.partial(jax.shard_map, mesh=mesh, out_specs=spec, check_vma=False)

    def psum(part: Any) -> Any:
        return jax.lax.psum(part, "ranks")

    def psums(count: Any, part: Any) -> Any:
        return jax.lax.fori_loop(0, count, lambda _, last: psum(last), part)

    call = jax.jit(shard_map(psum, in_specs=spec))
    loop = jax.jit(shard_map(psums, in_specs=(whole, spec)))

    pattern = np.arange(size // 4, dtype=np.float32) % 1021
    data = jax.make_array_from_process_local_data(sharding, pattern + jax.process_index())
    total = call(data) if way == "call" else loop(1, data)
    if not np.array_equal(total.addressable_data(0), pattern * mesh.size + sum(range(mesh.size))):
        raise RuntimeError(f"a wrong sum of {size} bytes")
    zeros = jax.make_array_from_process_local_data(sharding, 0 * pattern)  # their sums stay finite

    def run(count: int) -> None:
        if way == "loop":
            loop(count, zeros).block_until_ready()
        else:
            for _ in range(count):
                call(zeros).block_until_ready()

    return run


def time_psums(size: int, way: str, count: int) -> float:
    run = workload(size, way)
    run(1)  # so that the ranks start together
    began = time.perf_counter()
    run(count)
    return (time.perf_counter() - began) / count


def on_all(ranks: list[ProcessPoolExecutor], *arguments: Any) -> float:
    """Seconds a psum, on the slowest rank."""
    runs = [rank.submit(time_psums, *arguments) for rank in ranks]
    return max(run.result() for run in runs)


def start_job(library: str, size: int, stack: contextlib.ExitStack) -> list[ProcessPoolExecutor]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    spawn = multiprocessing.get_context("spawn")
    ranks = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(size)]
    for run in [rank.submit(start, library, port, n, size) for n, rank in enumerate(ranks)]:
        run.result()
    for rank in ranks:  # each waits there for the others
        stack.callback(rank.submit, jax.distributed.shutdown)
    return ranks


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, metavar="BYTES")
    args = parser.parse_args()
    if any(size < 1 or size % 4 for size in args.sizes):
        parser.error("--sizes must be positive multiples of 4")
    if args.ranks < 2:
        parser.error("--ranks must be at least 2")

    print(f"jax {jax.__version__}, {args.ranks} ranks")
    print(f"{'bytes':>10} {'way':>5} {'wigwag':>10} {'gloo':>10} {'ratio':>7}", flush=True)
    with contextlib.ExitStack() as stack:
        jobs = [start_job(library, args.ranks, stack) for library in LIBRARIES]
        for size in args.sizes:
            for way in ("call", "loop"):
                counts = [1 + int(TURN_SECONDS / on_all(job, size, way, 20)) for job in jobs]
                turns = [
                    [on_all(job, size, way, count) for job, count in zip(jobs, counts, strict=True)]
                    for _ in range(TURNS)
                ]
                ours, gloo = (1e6 * statistics.median(times) for times in zip(*turns, strict=True))
                row = f"{size:>10} {way:>5} {ours:>10.1f} {gloo:>10.1f} {gloo / ours:>7.1f}"
                print(row, flush=True)


if __name__ == "__main__":
    main()
