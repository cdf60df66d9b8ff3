"""Attaches a library to the MPItrampoline inside jaxlib, which forwards XLA's MPI calls to it.

MPItrampoline reads MPITRAMPOLINE_LIB once, while jaxlib is being loaded. If jaxlib is loaded
already, its initialisation is run again. jaxlib does not export that function, so it is found in
jaxlib's symbol table.
"""

import ctypes
import importlib
import mmap
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_VARIABLE = "MPITRAMPOLINE_LIB"
_INITIALISE, _IS_INITIALISED = "mpitrampoline_init", "did_init_mpitrampoline"

# ELF64, little-endian.
_FILE_HEADER = struct.Struct("<6s34xQ12xH")  # identity, offset and count of the section headers
_SECTION = struct.Struct("<4xI8xQQQI20x")
_SYMBOL = struct.Struct("<I2xHQQ")
_IDENTITY = b"\x7fELF\x02\x01"
_SYMBOL_TABLE = 2
_RTLD_DI_LINKMAP = 2


class _Section(NamedTuple):
    kind: int
    address: int
    offset: int
    size: int
    link: int


class _Symbol(NamedTuple):
    address: int
    offset: int  # in the file
    size: int


def attach(library: Path) -> None:
    """Imports jax. Only the library can tell whether it has been attached."""
    before = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = str(library)
    try:
        if "jaxlib._jax" in sys.modules:
            _initialise_again(Path(sys.modules["jaxlib"].__path__[0], "libjax_common.so"))
        importlib.import_module("jax")
    finally:
        # Other users of MPItrampoline, here or in a child, want a whole MPI.
        if before is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = before


def _initialise_again(path: Path) -> None:
    """Does nothing unless the file has both symbols, and is the one that is loaded."""
    try:
        base = _load_address(path)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
            symbols = _find_symbols(image, [_INITIALISE, _IS_INITIALISED])
            function, flag = symbols[_INITIALISE], symbols[_IS_INITIALISED]
            code = image[function.offset : function.offset + function.size]
    except (OSError, KeyError):
        return
    if code and flag.size == 1 and ctypes.string_at(base + function.address, len(code)) == code:
        ctypes.c_bool.from_address(base + flag.address).value = False
        ctypes.PYFUNCTYPE(None)(base + function.address)()


def _load_address(path: Path) -> int:
    loaded = ctypes.CDLL(str(path), mode=os.RTLD_NOLOAD)
    link_map = ctypes.POINTER(ctypes.c_size_t)()  # whose first member is the address
    dlinfo = ctypes.CDLL("libdl.so.2").dlinfo
    if dlinfo(ctypes.c_void_p(loaded._handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map)) != 0:
        raise OSError(f"the loader does not know {path}")
    return link_map.contents.value


def _find_symbols(image: mmap.mmap, names: Iterable[str]) -> dict[str, _Symbol]:
    identity, start, count = _FILE_HEADER.unpack_from(image)
    if identity != _IDENTITY:
        return {}
    headers = image[start : start + count * _SECTION.size]
    sections = [_Section(*fields) for fields in _SECTION.iter_unpack(headers)]
    table = next((section for section in sections if section.kind == _SYMBOL_TABLE), None)
    if table is None:
        return {}

    strings = sections[table.link]
    start, end = strings.offset, strings.offset + strings.size
    wanted = {image.find(f"\0{name}\0".encode(), start, end) + 1 - start: name for name in names}
    found = {}
    entries = image[table.offset : table.offset + table.size]
    for name, index, address, size in _SYMBOL.iter_unpack(entries):
        if name in wanted:
            section = sections[index]
            found[wanted[name]] = _Symbol(address, section.offset + address - section.address, size)
    return found
