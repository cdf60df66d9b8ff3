"""Times an allreduce of NumPy arrays with Wigwag and with mpi4py, in turns, and checks both.

mpirun -np 2 python examples/bench_numpy.py
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import wigwag
from mpi4py import MPI
from numpy.typing import NDArray

Floats = NDArray[np.float32]
mpi = MPI.COMM_WORLD


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", type=int, nargs="+", default=[8, 1 << 10, 1 << 16])
    parser.add_argument("--rounds", type=int, default=201, help="turns of each library")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or min(arguments.bytes) < 4:
        parser.error("it takes at least 1 round and 4 bytes")
    world = wigwag.Communicator.from_exchange(mpi.allgather, mpi.rank, mpi.size)

    def with_wigwag(data: Floats, calls: int) -> None:
        for _ in range(calls):
            world.allreduce(data)

    def with_mpi4py(data: Floats, calls: int) -> None:
        in_place = MPI.IN_PLACE
        for _ in range(calls):
            mpi.Allreduce(in_place, data)

    def microseconds(run: Callable[[Floats, int], None], count: int) -> float:
        """Of one call, on the slowest rank."""
        positions = np.arange(count, dtype=np.float32) % 100
        data = positions + np.float32(world.rank)
        run(data, 1)
        if not np.array_equal(data, positions * world.size + sum(range(world.size))):
            raise SystemExit(f"{run.__name__} gave a wrong sum")
        data[:] = 0  # repeated sums would overflow
        calls = max(1, min(200, 200_000 // count))  # short, so that most turns are not preempted
        mpi.Barrier()
        start = time.perf_counter()
        run(data, calls)
        return float(mpi.allreduce((time.perf_counter() - start) / calls * 1e6, MPI.MAX))

    if world.rank == 0:
        print(f"{world.size} ranks, float32, {MPI.Get_library_version().split(',')[0]}")
        print(f"{'bytes':>10}{'wigwag us':>12}{'mpi4py us':>12}{'ratio':>8}")
    for size in arguments.bytes:
        turns = [
            (microseconds(with_wigwag, size // 4), microseconds(with_mpi4py, size // 4))
            for _ in range(arguments.rounds)
        ]
        ours, theirs = (statistics.median(times) for times in zip(*turns, strict=True))
        if world.rank == 0:
            print(f"{size:>10}{ours:>12.2f}{theirs:>12.2f}{theirs / ours:>8.2f}")


if __name__ == "__main__":
    main()
