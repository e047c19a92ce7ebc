"""The three tables of a zstd block's sequences section, which a block may take over from earlier ones.

RFC 8878, sections 3.1.1.3.2.1 and 4.1.1. Nothing here raises: damage gives nonsense, which the decoder refuses.
"""

from collections.abc import Sequence

_PREDEFINED, _ONE_SYMBOL, _DESCRIBED, _REPEATED = range(4)
_SHIFTS = (6, 4, 2)
_LONGEST_DESCRIPTION = 256


def table_sources(section: bytes, before: Sequence[bytes]) -> list[bytes]:
    """For each table, the section that brings it. `before` is the result for the last section."""
    return [earlier if mode == _REPEATED else section for mode, earlier in zip(_modes(section), before)]


def with_own_tables(section: bytes, sources: Sequence[bytes]) -> bytes:
    """The same sequences, in a section that needs no earlier one."""
    modes = sum(_modes(source)[table] << _SHIFTS[table] for table, source in enumerate(sources))
    tables = b"".join(source[slice(*_edges(source)[table : table + 2])] for table, source in enumerate(sources))
    return section[: _modes_at(section)] + bytes([modes]) + tables + section[_edges(section)[-1] :]


def _modes_at(section: bytes) -> int:
    if section[:1] < b"\x80":
        return 1
    return 2 if section[0] < 255 else 3


def _modes(section: bytes) -> list[int]:
    at = _modes_at(section)
    modes = section[at] if at < len(section) else 0
    return [modes >> shift & 3 for shift in _SHIFTS]


def _edges(section: bytes) -> list[int]:
    """Where each table starts, and where the last one ends."""
    edges = [at := _modes_at(section) + 1]
    for mode in _modes(section):
        if mode == _ONE_SYMBOL:
            at += 1
        elif mode == _DESCRIBED:
            at += _description_length(section[at : at + _LONGEST_DESCRIPTION])
        edges.append(at)
    return edges


def _description_length(data: bytes) -> int:
    """A description lists the symbols' shares of a power of two, and ends when they add up to it."""
    bits, at = int.from_bytes(data, "little"), 4
    remaining = 32 << (bits & 15)
    while remaining > 0 and at < 8 * len(data):
        width = (remaining + 1).bit_length()
        half, short_values = 1 << width - 1, (1 << width) - 2 - remaining
        value = (bits >> at) % half
        if value < short_values:
            at += width - 1
        else:
            if bits >> at & half:
                value += half - short_values
            at += width
        remaining -= abs(value - 1)
        if value == 1:  # a share of zero is followed by a count of further zeros, two bits at a time
            while bits >> at & 3 == 3:
                at += 2
            at += 2
    return -(-at // 8)
