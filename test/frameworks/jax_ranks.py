"""The ranks of test_jax.py: `python jax_ranks.py SCENARIO SIZE` runs that function on each.

Its last line gives the statuses with which the ranks ended.
"""

import atexit
import functools
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import wigwag.jax
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

COORDINATOR = "127.0.0.1:29500"  # in a network namespace of the test's own


def start(enable: bool = True) -> None:
    if enable:
        wigwag.jax.enable()
    jax.distributed.initialize(
        COORDINATOR,
        size,
        rank,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=300,
    )


def mesh_of(ranks: Any, *names: str) -> Mesh:
    return Mesh(np.array(jax.devices())[np.array(ranks)], names or ("i",))


def values_of(ranks: Any, count: int = 12, dtype: Any = np.float32) -> np.ndarray:
    """A row for each rank, of small whole numbers that depend on the rank and the position."""
    ranks = np.ravel(ranks)[:, None]
    return ((np.arange(count) * (2 * ranks + 3) + 7 * ranks) % 5 + 1).astype(dtype)


def apply(function: Callable[[Any], Any], mesh: Mesh, own: np.ndarray) -> np.ndarray:
    """Runs `function` on each rank's row."""
    spec = PartitionSpec(mesh.axis_names)
    rows = jax.make_array_from_single_device_arrays(
        (mesh.size, *own.shape),
        NamedSharding(mesh, spec),
        [jax.device_put(own[None], jax.local_devices()[0])],
    )
    mapped = jax.shard_map(
        lambda row: function(row[0])[None],
        mesh=mesh,
        in_specs=spec,
        out_specs=spec,
        check_vma=False,
    )
    return np.asarray(jax.jit(mapped)(rows).addressable_data(0))[0]


def same(got: np.ndarray, want: np.ndarray) -> None:
    np.testing.assert_array_equal(got, want.astype(got.dtype), strict=True)


def check_axis(mesh: Mesh, axis: Any, ranks: list[int], count: int = 12, dtype: Any = "f") -> None:
    """Every collective along `axis`, on which this rank's group is `ranks`."""
    rows, me, n = values_of(ranks, count, dtype), ranks.index(rank), len(ranks)
    parts = rows.reshape(n, n, -1)

    def everything(row: Any) -> Any:
        results = [
            lax.psum(row, axis),
            lax.all_gather(row, axis, tiled=True),
            lax.psum_scatter(row, axis, tiled=True),
            lax.all_to_all(row, axis, 0, 0, tiled=True),
            lax.ppermute(row, axis, [(i, (i + 1) % n) for i in range(n)]),
            lax.ppermute(row, axis, [(n - 1, 0)]),  # the others get zeros
        ]
        if not jnp.iscomplexobj(row):
            results += [lax.pmin(row, axis), lax.pmax(row, axis)]
        return jnp.concatenate(results)

    want = [rows.sum(0), rows.ravel(), parts.sum(0)[me], parts[:, me].ravel()]
    want += [rows[me - 1], rows[-1] * (me == 0)]
    if not np.iscomplexobj(rows):
        want += [rows.min(0), rows.max(0)]
    same(apply(everything, mesh, rows[me]), np.concatenate(want))


def wait_for(file: str) -> None:
    while not Path(file).exists():
        time.sleep(0.001)


def psum(row: Any) -> Any:
    return lax.psum(row, "i")


def collectives() -> None:
    jax.config.update("jax_enable_x64", True)
    start()
    everyone = list(range(size))
    for dtype in [*"bBhHiIqQfdFD", jnp.bfloat16]:
        check_axis(mesh_of(everyone), "i", everyone, dtype=dtype)
    check_axis(mesh_of(everyone), "i", everyone, count=size * 700_001)
    flags = values_of(everyone) > 4
    same(apply(lambda row: lax.pmax(row, "i"), mesh_of(everyone), flags[rank]), flags.any(0))
    rows = values_of(everyone)
    same(np.asarray(jax.pmap(psum, "i")(rows[rank][None]).addressable_data(0))[0], rows.sum(0))
    spread = jax.make_array_from_process_local_data(
        NamedSharding(mesh_of(everyone), PartitionSpec("i")), rows[rank][None]
    )
    same(np.asarray(jnp.prod(spread, 0)), rows.prod(0))


def axes_of_a_mesh() -> None:
    start()
    # The second has one row in common with the first, and so only some ranks need a new group.
    for grid in (np.array([[0, 1], [2, 3]]), np.array([[0, 1], [3, 2]])):
        mesh = mesh_of(grid, "x", "y")
        ((row, column),) = np.argwhere(grid == rank)
        check_axis(mesh, "x", grid[:, column].tolist())
        check_axis(mesh, "y", grid[row].tolist())
        check_axis(mesh, ("x", "y"), grid.ravel().tolist())
    check_axis(mesh_of([[0], [1], [2], [3]], "x", "y"), "y", [rank])

    groups = [[0, 1, 3], [2]]
    total = apply(
        lambda row: lax.psum(row, "i", axis_index_groups=groups),
        mesh_of(range(4)),
        values_of(rank)[0],
    )
    same(total, values_of(groups[rank == 2]).sum(0))


def meshes_of_some_processes() -> None:
    start()
    # Groups that begin with the same device look alike to MPI_Comm_split.
    for ranks in ([0, 1], [0, 2], [2, 1], [0, 1, 2], [0], [0, 1]):
        if rank in ranks:
            check_axis(mesh_of(ranks), "i", ranks)


def automatic_sharding() -> None:
    start()
    mesh, matrix = mesh_of([[0, 1], [2, 3]], "x", "y"), values_of(range(8), 8)
    specs = [PartitionSpec(*axes) for axes in [("x", "y"), ("y", "x"), (("y", "x"),), (None, "x")]]
    with jax.set_mesh(mesh):
        for source in specs:
            array = jax.make_array_from_callback(
                matrix.shape, NamedSharding(mesh, source), lambda index: matrix[index]
            )
            for target in specs:
                product = jax.jit(lambda a: a @ a.T + a, out_shardings=target)(array)
                (shard,) = product.addressable_shards
                same(np.asarray(shard.data), (matrix @ matrix.T + matrix)[shard.index])


def pool_threads() -> None:
    """XLA runs a program of many independent steps on its pool, and makes the groups there."""
    start()
    mesh, rows = mesh_of(range(size)), values_of(range(size), 50_000)

    def many(row: Any) -> Any:
        ring = [(i, (i + 1) % size) for i in range(size)]
        steps = [lax.ppermute(jnp.sort(row * k), "i", ring) for k in range(1, 13)]
        return lax.fori_loop(0, 3, lambda _, last: psum(last), sum(psum(s) for s in steps))

    want = np.sort(rows).sum(0) * sum(range(1, 13)) * size**3
    same(apply(many, mesh, rows[rank]), want)
    results = []
    thread = threading.Thread(target=lambda: results.append(apply(many, mesh, rows[rank])))
    thread.start()
    thread.join()
    same(results[0], want)


def after_the_main_thread() -> None:
    def train() -> None:
        threading.main_thread().join()
        check_axis(mesh_of(range(size)), "i", list(range(size)))

    start()
    jax.devices()
    threading.excepthook = lambda _: os._exit(1)
    threading.Thread(target=train).start()


def local_work_while_a_group_is_made() -> None:
    """Rank 0's main thread waits for rank 1, which waits for rank 0's other thread."""
    jax.config.update("jax_num_cpu_devices", 2)
    start()
    library, is_waiting = sys.modules["wigwag._jax.library"].Library, threading.Event()
    announce = library.announce_group

    def announce_and_tell(*arguments: Any) -> None:
        announce(*arguments)
        is_waiting.set()

    def load() -> None:
        is_waiting.wait()
        jnp.sort(jax.device_put(values_of(0), jax.local_devices()[1])).block_until_ready()
        Path("loaded").touch()

    library.announce_group = announce_and_tell
    mesh = mesh_of([0, 2])
    if rank == 0:
        threading.Thread(target=load).start()
    else:
        wait_for("loaded")
    check_axis(mesh, "i", [0, 1])


def slow_psum_on(device: int) -> tuple[Callable[[], Any], np.ndarray]:
    """A call on each process's `device`, to which the rank of that number comes late."""
    sharding = NamedSharding(mesh_of([device, 2 + device]), PartitionSpec("i"))
    rows = values_of(range(size), 5000) * 100**device
    array = jax.make_array_from_process_local_data(sharding, rows[rank][None])

    def late(row: Any) -> Any:
        sorts = jnp.where(lax.axis_index("i") == device, 300, 1)
        return psum(lax.fori_loop(0, sorts, lambda _, last: jnp.sort(last), row))

    spec = sharding.spec
    mapped = jax.shard_map(late, mesh=sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return functools.partial(jax.jit(mapped), array), np.sort(rows).sum(0)


def two_meshes_at_once() -> None:
    """Each device has a queue of its own, so the ranks make the two calls in opposite orders."""
    jax.config.update("jax_num_cpu_devices", 2)
    start()
    calls = [slow_psum_on(0), slow_psum_on(1)]
    for _ in range(4):
        for result, want in [(call(), want) for call, want in calls]:
            same(np.asarray(result.addressable_data(0))[0], want)


def two_meshes_in_opposite_orders() -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    start()
    call, _ = slow_psum_on(rank)
    with pytest.raises((wigwag.MismatchError, jax.errors.JaxRuntimeError), match="same order"):
        call()


def mismatch() -> None:
    start()
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"wigwag: .*rank 1 .*13 float32"):
        apply(psum, mesh_of(range(size)), values_of(rank, 12 + (rank == 1))[0])


def first_call() -> None:
    """The call that confirms the group is not one of the program's."""
    start()
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"wigwag: allreduce #1 on rank"):
        apply(psum, mesh_of(range(size)), values_of(rank, 12 + rank)[0])


def mismatched_permutation() -> None:
    start()
    swap = functools.partial(lax.ppermute, axis_name="i", perm=[(0, 1), (1, 0)])
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"wigwag: .*rank [01]"):
        apply(swap, mesh_of(range(size)), values_of(rank, 500_000 + rank)[0])


def death() -> None:
    start()
    mesh = mesh_of(range(size))
    apply(psum, mesh, values_of(rank)[0])
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"wigwag: .*rank 1"):
        apply(psum, mesh, values_of(rank)[0])
    os.write(1, b"told\n")  # in one piece, since the ranks share the pipe
    if rank == 0:  # its coordinator must outlive the other survivor
        wait_for("told")
    Path("told").touch()
    os._exit(0)  # JAX's own exit would wait for the dead rank


def uncaught_exception() -> None:
    start()
    mesh = mesh_of(range(size))
    apply(psum, mesh, values_of(rank)[0])
    if rank == 1:
        raise KeyError("typo")
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"rank 1.*KeyError\('typo'\)"):
        apply(psum, mesh, values_of(rank)[0])


def exit_with_calls_queued() -> None:
    start()
    sharding = NamedSharding(mesh_of(range(size)), PartitionSpec("i"))
    rows = jax.make_array_from_process_local_data(sharding, values_of(rank, 100_000))
    mix = jax.jit(lambda rows: rows.max(0) + 0 * rows, out_shardings=sharding)
    mix(rows).block_until_ready()
    if rank == 0:
        atexit.register(Path("exiting").touch)
    else:
        wait_for("exiting")
    for _ in range(5):
        rows = mix(rows)
    if rank != 0:
        same(np.asarray(rows.addressable_data(0))[0], values_of(range(size), 100_000).max(0))


def unsupported() -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    start()
    spread = jax.make_array_from_process_local_data(
        NamedSharding(mesh_of(range(4)), PartitionSpec("i")), values_of([rank, rank])
    )
    same(np.asarray((spread + 1).addressable_data(0)), values_of(rank) + 1)  # no collective
    with pytest.raises(wigwag.ArgumentError, match="2 devices of process 0"):
        spread.sum()
    mesh = mesh_of([0, 2])
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"Unsupported .* f16"):
        apply(psum, mesh, values_of(rank, dtype=np.float16)[0])
    check_axis(mesh, "i", [0, 1])


def too_large() -> None:
    """XLA would pass these 4 GiB as a count of 0, and the call would succeed."""
    start()
    mesh, spec = mesh_of(range(size)), PartitionSpec("i")
    untouched = jnp.from_dlpack(np.frombuffer(mmap.mmap(-1, 2**32), np.float32))
    array = jax.make_array_from_single_device_arrays(
        (size * 2**30,), NamedSharding(mesh, spec), [untouched]
    )
    swap = functools.partial(lax.ppermute, axis_name="i", perm=[(0, 1), (1, 0)])
    with pytest.raises(wigwag.ArgumentError, match="collective-permute of 4294967296 bytes"):
        jax.jit(jax.shard_map(swap, mesh=mesh, in_specs=spec, out_specs=spec))(array)
    check_axis(mesh, "i", [0, 1])


def missed_group() -> None:
    start()
    jax.devices()
    sys.modules["wigwag._jax.groups"].groups_in = lambda *_: []
    with pytest.raises(jax.errors.JaxRuntimeError, match="did not find in the compiled program"):
        apply(psum, mesh_of(range(size)), values_of(rank)[0])


def absent_rank() -> None:
    os.environ["WIGWAG_TIMEOUT"] = "2"
    start(enable=rank == 0)
    if rank == 0:
        with pytest.raises(RuntimeError, match="rank 1 did not arrive"):
            jax.devices()


def enabled_after_initialize() -> None:
    start(enable=False)
    wigwag.jax.enable()
    wigwag.jax.enable()
    assert "MPITRAMPOLINE_LIB" not in os.environ
    check_axis(mesh_of(range(size)), "i", list(range(size)))
    assert jax.config.jax_cpu_collectives_implementation == "mpi"


if __name__ == "__main__":
    scenario, size = sys.argv[1], int(sys.argv[2])
    if len(sys.argv) > 3:
        rank = int(sys.argv[3])
        globals()[scenario]()
    else:
        ranks = [subprocess.Popen([sys.executable, *sys.argv, str(rank)]) for rank in range(size)]
        print("statuses:", [process.wait() for process in ranks])
