"""libwigwag_jax.so (python/jax/), which serves XLA's MPI calls."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path

from wigwag._errors import SetupError

PATH = Path(__file__).parent.with_name("libwigwag_jax.so")

# Takes this rank's bytes and a timeout in milliseconds, and gives the bytes of every rank.
Allgather = Callable[[bytes, int], list[bytes]]

_Exchange = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64, ctypes.c_void_p
)


class Library:
    def __init__(self) -> None:
        self._c = c = ctypes.CDLL(str(PATH))
        c.wigwag_jax_add_part.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t]
        c.wigwag_jax_connect.argtypes = [ctypes.c_int, ctypes.c_int, _Exchange]
        c.wigwag_jax_announce_group.argtypes = [ctypes.POINTER(ctypes.c_int), ctypes.c_size_t]
        c.wigwag_jax_abort.argtypes = [ctypes.c_char_p]
        c.wigwag_jax_last_error.restype = ctypes.c_char_p

    @property
    def is_attached(self) -> bool:
        """Whether XLA's MPI calls come here."""
        return ctypes.c_bool.in_dll(self._c, "wigwag_jax_is_attached").value

    @property
    def confirmation(self) -> int:
        """The int32 that the first call on an announced group must gather, before a device's id."""
        return ctypes.c_int32.in_dll(self._c, "wigwag_jax_confirmation").value

    def connect(self, rank: int, size: int, allgather: Allgather) -> None:
        errors: list[BaseException] = []

        def exchange(own: int, own_size: int, timeout_ms: int, parts: int) -> int:
            try:
                for part in allgather(ctypes.string_at(own, own_size), timeout_ms):
                    self._check(self._c.wigwag_jax_add_part(parts, part, len(part)))
            except BaseException as error:  # ctypes would drop it
                errors.append(error)
                return 1
            return 0

        status = self._c.wigwag_jax_connect(rank, size, _Exchange(exchange))
        if errors:
            raise errors[0]
        self._check(status)

    def announce_group(self, ranks: Sequence[int]) -> None:
        """Says which processes the next group that XLA makes has, in their order there."""
        array = (ctypes.c_int * len(ranks))(*ranks)
        self._check(self._c.wigwag_jax_announce_group(array, len(ranks)))

    def abort(self, reason: str) -> None:
        self._check(self._c.wigwag_jax_abort(reason.encode(errors="replace")))

    def _check(self, status: int) -> None:
        if status != 0:
            raise SetupError(self._c.wigwag_jax_last_error().decode(errors="replace"))
