"""Makes the groups of a computation before it first runs.

XLA makes a group with MPI_Comm_split when it first needs it, and keeps it for good. But only the
members call that, and they say neither who the others are nor how many. So each group is announced
to the library, and then a small all_gather on exactly its devices makes XLA ask for it. A group
that was missed is an error in the library, and never a wrong result.
"""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from wigwag._errors import ArgumentError, MismatchError
from wigwag._jax.library import Library
from wigwag._jax.replica_groups import groups_in


class Groups:
    """Those of one CPU client."""

    def __init__(self, library: Library, client: Any) -> None:
        self._library = library
        self._client = weakref.ref(client)  # JAX destroys it at exit
        self._process = client.process_index()
        self._lock = threading.Lock()
        self._made: set[tuple[int, ...]] = set()  # by the devices' ids
        self._thread = threading.local()

    def are_of(self, client: Any) -> bool:
        return client is self._client()

    def make_for(self, name: str, executable: Any, devices: Sequence[Any]) -> None:
        if getattr(self._thread, "is_making_one", False):
            return
        program = "\n".join(module.to_string() for module in executable.hlo_modules())
        groups = groups_in(program, len(devices))
        process, count = Counter(device.process_index for device in devices).most_common(1)[0]
        if groups and count > 1:
            raise ArgumentError(
                f"{name} has collectives and runs on {count} devices of process {process}, but "
                "Wigwag serves one device for each process. Start a process for each device"
            )
        for group in groups:
            members = [devices[index] for index in group]
            ids = tuple(device.id for device in members)
            own = [d for d in members if d.process_index == self._process]
            # The lock's holder waits for peers, so only a program with a new group waits for it.
            if own and ids not in self._made:
                with self._lock:
                    if ids not in self._made:
                        _call_on_new_thread(self._make, members, own[0])
                        self._made.add(ids)

    def _make(self, members: list[Any], own: Any) -> None:
        self._thread.is_making_one = True
        mesh = jax.sharding.Mesh(np.array(members), ("group",))
        spec = jax.sharding.PartitionSpec("group")
        with jax.disable_jit(False), jax.transfer_guard("allow"):
            value = jax.device_put(np.array([[self._library.confirmation, own.id]], np.int32), own)
            values = jax.make_array_from_single_device_arrays(
                (len(members), 2), jax.sharding.NamedSharding(mesh, spec), [value]
            )
            # Not a psum, for which XLA makes no group in a program on one device.
            gather = functools.partial(jax.lax.all_gather, axis_name="group", tiled=True)
            mapped = jax.shard_map(gather, mesh=mesh, in_specs=spec, out_specs=spec)
            self._library.announce_group([device.process_index for device in members])
            arrived = np.asarray(jax.jit(mapped)(values).addressable_data(0))[:, 1].tolist()
        # The library knows only processes, so to it the groups of their other devices look alike.
        if arrived != (ids := [device.id for device in members]):
            message = (
                f"rank {self._process} made a group of the devices {ids}, but the devices "
                f"{arrived} came. Every process must run its computations in the same order"
            )
            self._library.abort(message)
            pairs = zip(members, arrived, strict=True)
            raise MismatchError(message, [d.process_index for d, came in pairs if d.id != came])


def _call_on_new_thread(function: Callable[..., None], *arguments: Any) -> None:
    """A new thread has none of the caller's contexts, such as its mesh or trace.

    A ThreadPoolExecutor would refuse the work once the main thread has ended.
    """
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            function(*arguments)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    outcome.result()
