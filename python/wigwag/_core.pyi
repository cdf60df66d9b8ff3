import enum
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any, Final, Protocol, TypeAlias, overload

from typing_extensions import Buffer, Self

from wigwag._options import Options

class _SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...

_Array: TypeAlias = Buffer | _SupportsDLPack
_Op: TypeAlias = ReduceOp | Reduction
_Time: TypeAlias = float | timedelta  # a number is in seconds

ANY_SOURCE: Final[int]
"""As the source of a receive: whichever rank sends first."""

def _log_to_socket(owned: int, /) -> None: ...
def _log_to_stderr() -> None: ...
def _shared_bytes(count: int, /) -> memoryview: ...

class JobStatus:
    """A running job at one moment, as wigwag-status shows it."""

    @staticmethod
    def find(pid: int | None = None, *, with_calls: bool = False) -> list[JobStatus]:
        """The jobs of this user on this host, or only those of one process."""
    @property
    def verdict(self) -> str:
        """What holds the job up, in a few sentences."""
    @property
    def culprits(self) -> list[int]:
        """The global ranks that the verdict blames."""
    def text(self, lists_all: bool = False) -> str: ...
    def json(self) -> str: ...
    def metrics(self) -> str:
        """Prometheus' text format."""
    def trace(self) -> str:
        """A trace for Perfetto. The status must have been asked for `with_calls`."""

def status(*, with_calls: bool = False) -> JobStatus:
    """The job of this process. Any thread may ask at any time."""

def _abort_busy_communicators(reason: str, /) -> None: ...
def _finish_calls() -> bool:
    """Waits for the calls in flight. False if an error has been lost."""

class ReduceOp(enum.Enum):
    """How the ranks' elements are combined."""

    SUM = ...
    AVERAGE = ...
    PRODUCT = ...
    MIN = ...
    MAX = ...
    BIT_AND = ...
    BIT_OR = ...
    BIT_XOR = ...

class Reduction:
    """A reduction that has a parameter."""

    @staticmethod
    def premultiplied_sum(factor: float) -> Reduction:
        """Each rank multiplies its elements by its own `factor` before the sum."""

class Received:
    """What a receive took in."""

    @property
    def source(self) -> int: ...
    @property
    def count(self) -> int:
        """In elements. A message may be shorter than the array."""

class Request:
    """A call in flight. Leave its arrays alone until it has ended.

    If the request is dropped, a receive into a host array is withdrawn. Any other call goes on.
    """

    def is_done(self) -> bool:
        """Whether the call has ended. Never waits, but raises the error of a call that failed."""
    def wait(self) -> None:
        """Waits until the call has ended, and raises its error if it has one."""
    def wait_for(self, limit: _Time) -> bool:
        """Like `wait`, but returns False once `limit` has passed. The call goes on."""
    def received(self) -> Received:
        """Waits for a receive, and tells what it took in."""
    def set_timeout(self, timeout: _Time) -> None:
        """Gives this call a timeout of its own, counted from now."""

class Registration:
    """Keeps an array pinned for RDMA, for as long as this object lives."""

class Store:
    """A table of bytes that all ranks can reach, used only while they find each other."""

    def set(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes | None:
        """The value now. It does not wait for the key to appear."""

class MemoryStore(Store):
    """For ranks that are threads of one process."""

    def __init__(self) -> None: ...

class PrefixStore(Store):
    """A view of another store, in which every key gets `prefix` and a slash in front."""

    def __init__(self, prefix: str, store: Store) -> None: ...

class FileStore(Store):
    """A directory that all ranks see. It is made if it is not there."""

    def __init__(self, directory: str | os.PathLike[str]) -> None: ...

class TcpStore(Store):
    """A table that one process serves to the others. A server's port may be 0, for any free one."""

    def __init__(
        self, host: str, port: int, *, is_server: bool = False, options: Options | None = None
    ) -> None: ...
    @property
    def port(self) -> int: ...

class RedisStore(Store):
    """A Redis server. Jobs that share one each need a `PrefixStore` over it."""

    def __init__(
        self, host: str, port: int, password: str = "", *, options: Options | None = None
    ) -> None: ...

class Communicator:
    """One rank's handle on a group of ranks, for collectives and messages on arrays.

    An array is any object with the buffer protocol or DLPack, and is never copied. All ranks make
    the same collectives in the same order. Any thread may call, and a call releases the GIL.

    The arrays of a call are all on the host, or on a CUDA GPU on every rank. A GPU call runs after
    the work on the arrays' current stream, and has ended when it returns or its request is done.

    An `ArgumentError` leaves the communicator usable. After any other `Error`, only `shrink`
    recovers.
    """

    def __init__(self, store: Store, rank: int, size: int, options: Options | None = None) -> None:
        """Finds the other ranks through `store`."""
    @staticmethod
    def from_environment(options: Options | None = None) -> Communicator:
        """Under mpirun or srun, or from RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."""
    @staticmethod
    def from_exchange(
        exchange: Callable[[bytes], Sequence[bytes]],
        rank: int,
        size: int,
        options: Options | None = None,
    ) -> Communicator:
        """Finds the other ranks through an allgather that you already have, such as mpi4py's."""
    @staticmethod
    def join(store: Store, options: Options | None = None) -> Communicator:
        """Waits until a running group admits this process with `grow`, and returns that group."""
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def global_rank(self) -> int:
        """This rank in the whole job, which is how the text of an error names it."""
    def set_name(self, name: str) -> None:
        """Sets what this rank's errors and warnings call the group, in up to 200 bytes."""
    def close(self) -> None:
        """Finishes the calls in flight, and tells the others that this rank left."""
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
        /,
    ) -> None:
        """Closes it. An exception first aborts the group, if calls are in flight."""
    @overload
    def allreduce(self, data: _Array, op: _Op = ...) -> None:
        """Every rank gets the reduction of all ranks' elements. `data` may be strided."""
    @overload
    def allreduce(self, input: _Array, output: _Array, op: _Op = ...) -> None: ...
    @overload
    def allreduce_async(self, data: _Array, op: _Op = ...) -> Request: ...
    @overload
    def allreduce_async(self, input: _Array, output: _Array, op: _Op = ...) -> Request: ...
    def allreduce_batch(self, batch: Sequence[_Array], op: _Op = ...) -> None:
        """One allreduce for each array, with the small ones fused. All have one dtype."""
    def allreduce_batch_async(self, batch: Sequence[_Array], op: _Op = ...) -> Request: ...
    def allreduce_replicas(self, replicas: Sequence[_Array], op: _Op = ...) -> None:
        """Reduces over these arrays and over the ranks. Each of them gets the result."""
    def allreduce_replicas_async(self, replicas: Sequence[_Array], op: _Op = ...) -> Request: ...
    @overload
    def reduce(self, data: _Array, root: int, op: _Op = ...) -> None:
        """Only `root` gets the reduction."""
    @overload
    def reduce(self, input: _Array, output: _Array | None, root: int, op: _Op = ...) -> None: ...
    @overload
    def reduce_async(self, data: _Array, root: int, op: _Op = ...) -> Request: ...
    @overload
    def reduce_async(
        self, input: _Array, output: _Array | None, root: int, op: _Op = ...
    ) -> Request: ...
    def reduce_scatter(self, input: _Array, output: _Array, op: _Op = ...) -> None:
        """Rank r gets part r of the reduction."""
    def reduce_scatter_async(self, input: _Array, output: _Array, op: _Op = ...) -> Request: ...
    def reduce_scatterv(
        self, input: _Array, counts: Sequence[int], output: _Array, op: _Op = ...
    ) -> None:
        """Rank r gets part r of the reduction, which has `counts[r]` elements."""
    def reduce_scatterv_async(
        self, input: _Array, counts: Sequence[int], output: _Array, op: _Op = ...
    ) -> Request: ...
    @overload
    def broadcast(self, data: _Array, root: int) -> None:
        """Every rank gets the root's elements. `data` may be strided."""
    @overload
    def broadcast(self, input: _Array | None, output: _Array, root: int) -> None: ...
    @overload
    def broadcast_async(self, data: _Array, root: int) -> Request: ...
    @overload
    def broadcast_async(self, input: _Array | None, output: _Array, root: int) -> Request: ...
    @overload
    def allgather(self, data: _Array) -> None:
        """Part r of every rank's array becomes that of rank r."""
    @overload
    def allgather(self, input: _Array, output: _Array) -> None:
        """Part r of every `output` becomes rank r's `input`."""
    @overload
    def allgather_async(self, data: _Array) -> Request: ...
    @overload
    def allgather_async(self, input: _Array, output: _Array) -> Request: ...
    def allgatherv(self, input: _Array, output: _Array, counts: Sequence[int]) -> None:
        """Part r of every `output` becomes rank r's `input`, of `counts[r]` elements."""
    def allgatherv_async(self, input: _Array, output: _Array, counts: Sequence[int]) -> Request: ...
    def gather(self, input: _Array, output: _Array | None, root: int) -> None:
        """Part r of the root's `output` becomes rank r's `input`."""
    def gather_async(self, input: _Array, output: _Array | None, root: int) -> Request: ...
    def gatherv(
        self, input: _Array, output: _Array | None, counts: Sequence[int], root: int
    ) -> None:
        """A gather of `counts[r]` elements from rank r. Every rank passes the counts."""
    def gatherv_async(
        self, input: _Array, output: _Array | None, counts: Sequence[int], root: int
    ) -> Request: ...
    def scatter(self, input: _Array | None, output: _Array, root: int) -> None:
        """Rank r gets part r of the root's `input`."""
    def scatter_async(self, input: _Array | None, output: _Array, root: int) -> Request: ...
    def scatterv(
        self, input: _Array | None, counts: Sequence[int], output: _Array, root: int
    ) -> None:
        """A scatter of `counts[r]` elements to rank r. Every rank passes the counts."""
    def scatterv_async(
        self, input: _Array | None, counts: Sequence[int], output: _Array, root: int
    ) -> Request: ...
    def alltoall(self, input: _Array, output: _Array) -> None:
        """Part r of `input` goes to rank r, and part r of `output` comes from it."""
    def alltoall_async(self, input: _Array, output: _Array) -> Request: ...
    def alltoallv(
        self,
        input: _Array,
        input_counts: Sequence[int],
        output: _Array,
        output_counts: Sequence[int],
    ) -> None:
        """An alltoall in which each rank passes counts of its own."""
    def alltoallv_async(
        self,
        input: _Array,
        input_counts: Sequence[int],
        output: _Array,
        output_counts: Sequence[int],
    ) -> Request: ...
    def barrier(self) -> None:
        """Ends once every rank has called it."""
    def barrier_async(self) -> Request: ...
    def send(self, data: _Array, destination: int, tag: int = 0) -> None:
        """A large message waits for its receiver. `data` may be strided."""
    def send_async(self, data: _Array, destination: int, tag: int = 0) -> Request: ...
    def receive(self, data: _Array, source: int | Sequence[int], tag: int = 0) -> Received:
        """Takes the first message with `tag` from a rank, a list of ranks or `ANY_SOURCE`."""
    def receive_async(self, data: _Array, source: int | Sequence[int], tag: int = 0) -> Request: ...
    def send_receive(
        self, sends: Sequence[tuple[_Array, int]], receives: Sequence[tuple[_Array, int]]
    ) -> None:
        """Messages with tag 0 that move on together. Each is an array and the other rank."""
    def split(self, colour: int | None, key: int = 0) -> Communicator | None:
        """A collective that makes one group for each colour, ranked by `key` and then by rank.

        A rank that passes None joins no group, and gets None.
        """
    def subgroup(self, ranks: Sequence[int]) -> Communicator:
        """The group of `ranks`, ranked as listed. Only they call it, all with the same list."""
    def grow(self, store: Store, count: int) -> Communicator:
        """A collective that admits `count` processes which call `join`, as the highest ranks.

        The result replaces this communicator.
        """
    def shrink(self) -> Communicator:
        """After a failure, every survivor calls this once and gets a communicator of them all."""
    def register_buffer(self, data: _Array) -> Registration:
        """Pins `data`, so that RDMA moves large parts of it with no copy."""
    def abort(self, reason: str) -> None:
        """Fails this communicator on every rank, with an `AbortError` that carries `reason`."""
    def check(self) -> None:
        """Raises the communicator's error, if it has failed."""
    def set_timeout(self, timeout: _Time) -> None:
        """Changes how long a call of this rank may wait with nothing moving."""
    def finished_calls(self) -> int:
        """How many collectives have succeeded on this rank."""
    def finished_before_shrink(self) -> int:
        """Of a shrunk group: the old group's last collective that succeeded on every survivor."""
    def recent_calls(self) -> str:
        """This rank's latest collectives, oldest first, one a line."""
