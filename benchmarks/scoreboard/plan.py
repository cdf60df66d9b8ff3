"""Which commands to run, so that each peer meets Wigwag on its own best terms."""

import os
from dataclasses import dataclass, field
from pathlib import Path

CASES = {
    "allreduce": "on one host, against each MPI and the bare loop",
    "collectives": "allgather, reduce_scatter, alltoall and broadcast, against each MPI",
    "rewritten": "all five, on buffers that were just written",
    "cold": "allreduce, on buffers that no cache holds",
    "shared": "all five in shared buffers, against Intel MPI with its shared heap",
    "tcp": "all five over loopback, against Open MPI, and allreduce against Gloo",
    "bfloat16": "allreduce, against Wigwag's own float32",
    "crowded": "small allreduces with four ranks to a core, against Open MPI",
}
COLLECTIVES = ("allreduce", "allgather", "reduce_scatter", "alltoall", "broadcast")

CORES = len(os.sched_getaffinity(0))

# Nothing here leaves the host, and containers often run as root.
ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "I_MPI_FABRICS": "shm",
    "UCX_TLS": "self,sm",
    "FI_TCP_IFACE": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
}


@dataclass
class Run:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass
class Contest:
    """One table. Two MPIs cannot share a process, so it may take several runs."""

    title: str
    runs: list[Run]


class Planner:
    def __init__(self, bench: Path, peers: Path, sizes: str, timing: list[str]) -> None:
        self.bench = bench
        self.peers = peers
        self.sizes = sizes
        self.timing = timing
        # The build of an MPI's plug-in notes the launcher that goes with it.
        self.launchers = {
            family: note.read_text()
            for family in ("intelmpi", "openmpi", "mpich")
            if self.has(family) and (note := peers / f"{family}.launcher").is_file()
        }

    def has(self, peer: str) -> bool:
        return (self.peers / f"{peer}.so").is_file()

    def contests(self, cases: list[str], rank_counts: list[int]) -> list[Contest]:
        contests = []
        for case in cases:
            for ranks in [4 * CORES] if case == "crowded" else rank_counts:
                for name, runs in self._runs(case, ranks).items():
                    contests.append(Contest(f"{name}, {ranks} ranks", runs))
        return contests

    def _runs(self, case: str, ranks: int) -> dict[str, list[Run]]:
        if case == "tcp":
            return {f"{name} over TCP": self._over_tcp(ranks, name) for name in COLLECTIVES}
        if case == "shared":
            return {
                f"{name} of shared buffers": [self._shared(ranks, name)] for name in COLLECTIVES
            }
        if case == "bfloat16":
            both = ["allreduce", "-d", "bfloat16,float32", "--pin"]
            return {"bfloat16 allreduce": [self._spawned(ranks, both)]}
        if case == "crowded":
            runs = self._on_one_host(ranks, ["allreduce"], sizes="8,1K")
            return {f"allreduce on {CORES} cores": runs}
        buffers = case if case in ("rewritten", "cold") else "reused"
        names = {"collectives": COLLECTIVES[1:], "rewritten": COLLECTIVES}.get(case, ["allreduce"])
        contests = {}
        for name in names:
            flags = [name, "--buffers", buffers]
            if name == "allreduce" and ranks <= CORES and self.has("bare"):
                flags += ["--peer", "bare"]
            title = name if buffers == "reused" else f"{name} of {buffers} buffers"
            contests[title] = self._on_one_host(ranks, flags)
        return contests

    def _on_one_host(self, ranks: int, flags: list[str], sizes: str = "") -> list[Run]:
        # The others never yield, so with more ranks than cores they would only time the scheduler.
        families = [family for family in self.launchers if ranks <= CORES or family == "openmpi"]
        runs = [self._launched(family, ranks, flags, sizes) for family in families]
        pin = ["--pin"] if ranks <= CORES else []
        return runs or [self._spawned(ranks, [*flags, *pin], sizes)]

    def _shared(self, ranks: int, name: str) -> Run:
        if "intelmpi" not in self.launchers:
            return self._spawned(ranks, [name, "--shared"])
        run = self._launched("intelmpi", ranks, [name, "--shared"])
        # With this library, all that malloc gives lies in the heap.
        libraries = f"{run.environment['I_MPI_ROOT']}/lib"
        search_path = f"{libraries}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
        run.environment |= {"I_MPI_SHM_HEAP": "1", "LD_LIBRARY_PATH": search_path}
        run.command[1:1] = ["-genv", "LD_PRELOAD", f"{libraries}/libmpi_shm_heap_proxy.so"]
        return run

    def _over_tcp(self, ranks: int, name: str) -> list[Run]:
        runs = []
        if "openmpi" in self.launchers:
            runs.append(self._launched("openmpi", ranks, [name]))
            runs[0].environment["OMPI_MCA_btl"] = "self,tcp"
        if self.has("gloo") and name == "allreduce":
            # Unbound, or its I/O thread would have to share a core with its rank.
            runs.append(self._spawned(ranks, ["allreduce", "--peer", "gloo"]))
        runs = runs or [self._spawned(ranks, [name])]
        for run in runs:
            run.environment["WIGWAG_TRANSPORT"] = "tcp"
        return runs

    def _launched(self, family: str, ranks: int, flags: list[str], sizes: str = "") -> Run:
        environment = {}
        if family == "intelmpi":
            placing = ["-genv", "I_MPI_PIN_DOMAIN", "core"]
            environment["I_MPI_ROOT"] = str(Path(self.launchers[family]).parents[1])  # its tuning
        elif family == "mpich":
            placing = ["-bind-to", "core"]
        elif ranks <= CORES:
            placing = ["--host", f"localhost:{ranks}", "--bind-to", "core:overload-allowed"]
        else:
            placing = ["--oversubscribe", "--bind-to", "none"]  # which makes it yield
        launcher = [self.launchers[family], "-n", str(ranks), *placing]
        return Run([*launcher, *self._bench([*flags, "--peer", "mpi"], sizes)], environment)

    def _spawned(self, ranks: int, flags: list[str], sizes: str = "") -> Run:
        return Run(self._bench([*flags, "--spawn", str(ranks)], sizes))

    def _bench(self, flags: list[str], sizes: str) -> list[str]:
        timing = ["--sizes", sizes or self.sizes, *self.timing]
        return [str(self.bench), *flags, *timing, "--peer-dir", str(self.peers)]
