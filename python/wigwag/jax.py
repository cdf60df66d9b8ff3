"""Wigwag for JAX's collectives on CPU. Importing this module does not import JAX."""

from __future__ import annotations

import atexit
import dataclasses
import functools
import importlib
import importlib.util
import itertools
import sys
from typing import Any

from wigwag._errors import ArgumentError, SetupError
from wigwag._jax import library, trampoline

__all__ = ["enable"]

_exchanges = itertools.count()  # numbers them alike on all ranks, for the coordinator's keys


@functools.cache
def enable() -> None:
    """Makes JAX's CPU collectives between processes go through Wigwag.

    Every process calls this before JAX starts its backend, which it does at the first computation
    or `jax.devices()`. It may come before or after `import jax` and `jax.distributed.initialize`.
    Calling it again does nothing.
    """
    if importlib.util.find_spec("jax") is None:
        raise ModuleNotFoundError("wigwag.jax.enable() needs JAX: pip install jax", name="jax")
    if "jax" in sys.modules and _jax_module("xla_bridge").backends_are_initialized():
        raise ArgumentError(
            "JAX has already started its backend. Call wigwag.jax.enable() before the first "
            "computation, and before jax.devices()"
        )
    mpi = library.Library()
    trampoline.attach(library.PATH)
    version = sys.modules["jax"].__version__
    if not mpi.is_attached:
        raise SetupError(
            f"JAX {version} did not load Wigwag. Call wigwag.jax.enable() before anything imports "
            "jax, and leave MPITRAMPOLINE_DELAY_INIT unset"
        )
    try:
        _install_hooks(mpi)
    except (ImportError, AttributeError) as error:
        raise SetupError(f"Wigwag does not support JAX {version}: {error}") from error


def _jax_module(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")


def _install_hooks(mpi: library.Library) -> None:
    """One runs when JAX makes its CPU client, and one before each executable's first run."""
    from wigwag._jax.groups import Groups

    job, config = _jax_module("distributed").global_state, sys.modules["jax"].config
    factories = _jax_module("xla_bridge")._backend_factories
    executable = _jax_module("interpreters.pxla").UnloadedMeshExecutable
    make_client, build_call = factories["cpu"].factory, executable.build_unsafe_call
    groups: Groups | None = None

    def make_connected_client() -> Any:
        nonlocal groups
        if job.client is None or job.num_processes == 1:
            return make_client()
        # Here an error can be raised. XLA ignores that of MPI's own set-up.
        allgather = functools.partial(_allgather, job.client, job.process_id, job.num_processes)
        mpi.connect(job.process_id, job.num_processes, allgather)
        atexit.register(_abort_if_failing, mpi)
        config.update("jax_cpu_collectives_implementation", "mpi")
        client = make_client()
        groups = Groups(mpi, client)
        return client

    @functools.wraps(build_call)
    def build_call_with_groups(unloaded: Any) -> Any:
        if groups is not None and groups.are_of(unloaded.backend):
            groups.make_for(unloaded.name, unloaded.xla_executable, list(unloaded.device_list))
        return build_call(unloaded)

    factories["cpu"] = dataclasses.replace(factories["cpu"], factory=make_connected_client)
    executable.build_unsafe_call = build_call_with_groups


def _allgather(coordinator: Any, rank: int, size: int, own: bytes, timeout_ms: int) -> list[bytes]:
    prefix = f"wigwag/{next(_exchanges)}"
    coordinator.key_value_set_bytes(f"{prefix}/{rank}", own)
    parts = []
    for peer in range(size):
        try:
            parts.append(coordinator.blocking_key_value_get_bytes(f"{prefix}/{peer}", timeout_ms))
        except RuntimeError as error:
            raise SetupError(
                f"set-up on rank {rank}: rank {peer} did not arrive. Every process must call "
                f"wigwag.jax.enable(). JAX's coordinator says: {error}",
                [peer],
            ) from error
    return parts


def _abort_if_failing(mpi: library.Library) -> None:
    """At exit JAX waits for the other processes, which may be waiting for this one's collective."""
    if (uncaught := getattr(sys, "last_value", None)) is not None:
        mpi.abort(f"it is exiting on {uncaught!r}")
