"""Finds, in the text of a compiled XLA program, the groups of devices that its collectives use.

A device is named by its position in the program's list of devices. XLA writes the groups of one
collective in any of three ways, which here all mean {{0,2},{1,3}}:

    {{0,2},{1,3}}
    [2,2]<=[2,2]T(1,0)          0 to 3 shaped as [2,2] and transposed, then as 2 groups of 2
    mesh['x'=2,'y'=2] {'x'}     the devices that differ only along x

A mesh may list its `device_ids`, and `'x':(a)b` is the middle axis of x shaped as [a, b, rest].
"""

import itertools
import math
import re
from collections.abc import Sequence

from wigwag._errors import ArgumentError

Group = tuple[int, ...]

_COLLECTIVE = re.compile(
    r"^\s*(?:ROOT )?\S+ = ([^\"\n]*?) "
    r"(all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(.*",
    re.M,
)
_SHAPE = re.compile(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]")  # the bits of an element, and the dimensions
_LIST = re.compile(r"\{((?:\{[\d,]*\},?)*)\}")
_TRANSPOSED = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
_IOTA = re.compile(rf"\[\d+,(\d+)\]<={_TRANSPOSED}")
_MESH = re.compile(
    rf"mesh\[([^\]]*)\](?:, device_ids=\((?:{_TRANSPOSED}|([\d,]+))\))? \{{([^}}]*)\}}"
)
_MESH_AXIS = re.compile(r"'([^']*)'=(\d+)")
_GROUPED_AXIS = re.compile(r"'([^']*)'(?::\((\d+)\)(\d+))?")


def groups_in(program: str, device_count: int) -> list[Group]:
    """Each group once, in the order of the text. Refuses a collective that is too large."""
    groups: list[Group] = []
    for match in _COLLECTIVE.finditer(program):
        line, result, kind = match[0], match[1], match[2]
        _, has_groups, text = line.partition(" replica_groups=")
        # With a channel and without this flag, the numbers are those of replicas. JAX has one.
        names_replicas = (
            kind != "all-to-all"
            and " channel_id=" in line
            and " use_global_device_ids=true" not in line
        )
        listed = _parse(text) if has_groups and not names_replicas else []
        listed = listed or [tuple(range(device_count))]
        _check_size(kind, result, len(listed[0]))
        groups += listed
    return list(dict.fromkeys(groups))


def _check_size(kind: str, result: str, group_size: int) -> None:
    """XLA cuts a count to 32 bits, so the library would take 2^32 + 1 for 1."""
    for bits, dimensions in _SHAPE.findall(result):
        count, unit = math.prod(_numbers(dimensions)), "elements"
        if kind == "all-gather":
            count //= group_size
        elif kind in ("all-to-all", "collective-permute"):
            count, unit = count * math.ceil(int(bits or 8) / 8), "bytes"
        if count >= 2**31:
            raise ArgumentError(
                f"the program has one {kind} of {count} {unit} for each rank, but XLA's MPI "
                "interface counts only to 2^31 - 1. Split the array"
            )


def _parse(text: str) -> list[Group]:
    if match := _LIST.match(text):
        return [tuple(_numbers(group)) for group in re.findall(r"\{([\d,]+)\}", match[1])]
    if match := _IOTA.match(text):
        return _cut(_transposed(_numbers(match[2]), _numbers(match[3])), int(match[1]))
    if match := _MESH.match(text):
        axes, shape, order, listed, grouped = match.groups()
        groups = _along_axes(axes, grouped)
        if ids := _transposed(_numbers(shape), _numbers(order)) if shape else _numbers(listed):
            return [tuple(ids[index] for index in group) for group in groups]
        return groups
    raise ArgumentError(
        f"Wigwag cannot read the replica groups of this version of JAX: {text[:100]}"
    )


def _along_axes(axes: str, grouped: str) -> list[Group]:
    # An axis is cut into parts at these products of its leading parts' sizes.
    cuts = {name: {1, int(size)} for name, size in _MESH_AXIS.findall(axes)}
    spans = []
    for name, before, size in _GROUPED_AXIS.findall(grouped):
        first, last = (int(before), int(before) * int(size)) if size else (1, max(cuts[name]))
        cuts[name] |= {first, last}
        spans.append((name, first, last))

    parts = [(name, *pair) for name in cuts for pair in itertools.pairwise(sorted(cuts[name]))]
    shape = [last // first for _, first, last in parts]
    inner = [parts.index(span) for span in spans if span[1] != span[2]]
    outer = [index for index in range(len(parts)) if index not in inner]
    return _cut(_transposed(shape, outer + inner), math.prod(shape[index] for index in inner))


def _transposed(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """0, 1, 2, ... given `shape`, with its axes put in `order` if there is one, and flattened."""
    values = [0]
    for axis in order or range(len(shape)):
        stride = math.prod(shape[axis + 1 :])
        values = [value + step * stride for value in values for step in range(shape[axis])]
    return values


def _cut(values: Sequence[int], size: int) -> list[Group]:
    return [tuple(values[start : start + size]) for start in range(0, len(values), size)]


def _numbers(text: str | None) -> list[int]:
    return [int(number) for number in text.split(",")] if text else []
