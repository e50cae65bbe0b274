"""Finds a variable that a loaded library does not export, as a debugger would.

A library on Linux is an ELF file. Unless it was stripped, it has a table of all its symbols, each
with its distance from the place where the file is loaded.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from typing import NamedTuple

import numpy as np

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_SECTION = struct.Struct("<4xI16xQQI20x")
_SYMBOL = np.dtype(
    {
        "names": ["name", "kind", "distance", "size"],
        "formats": ["<u4", "u1", "<u8", "<u8"],
        "offsets": [0, 4, 8, 16],
    }
)
_SYMBOL_TABLE = 2  # a kind of section
_PRIVATE_VARIABLE = 1  # a kind of symbol: in C, a static one


class _Section(NamedTuple):
    kind: int
    start: int
    size: int
    link: int  # for a table of symbols, the section that has their names


def private_uint32(library: str, name: str) -> ctypes.c_uint32 | None:
    """The variable itself, or None if there is any doubt about where it lies."""
    try:
        regions = _regions_of(library)
        distances = _distances(library, name, size=4) if regions else []
    except (OSError, ValueError, IndexError, struct.error):  # not Linux, or not such a file
        return None
    if len(distances) != 1:
        return None
    address = min(span.start for span in regions) + distances[0]
    if any(address in span and is_writable for span, is_writable in regions.items()):
        return ctypes.c_uint32.from_address(address)
    return None


def _regions_of(library: str) -> dict[range, bool]:
    """Its addresses, and whether they can be written. None if the file has since been replaced."""
    regions = {}
    with open("/proc/self/maps", "rb") as lines:
        for line in lines:
            span, permissions, *_, file = line.rstrip(b"\n").split(maxsplit=5)
            if file == os.fsencode(library):
                start, end = (int(each, 16) for each in span.split(b"-"))
                regions[range(start, end)] = b"w" in permissions
    return regions


def _distances(library: str, name: str, size: int) -> list[int]:
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as elf:
        if elf[: len(_MAGIC)] != _MAGIC:
            return []
        first, count = struct.unpack_from("<40xQ12xH", elf)
        headers = elf[first : first + count * _SECTION.size]
        sections = [_Section(*fields) for fields in _SECTION.iter_unpack(headers)]
        table = next((each for each in sections if each.kind == _SYMBOL_TABLE), None)
        if table is None:
            return []
        symbols = np.frombuffer(elf[table.start : table.start + table.size], _SYMBOL)
        variables = symbols[(symbols["kind"] == _PRIVATE_VARIABLE) & (symbols["size"] == size)]
        names, wanted = sections[table.link].start, name.encode() + b"\0"
        return [
            distance
            for at, _, distance, _ in variables.tolist()
            if elf[names + at : names + at + len(wanted)] == wanted
        ]
