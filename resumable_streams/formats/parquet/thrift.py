"""Thrift's compact protocol, without a schema: enough to read page headers and to edit a Parquet footer.

A struct is {field id: [type, value]}, a list is [item type, items], and a map is its bytes. Every value takes at least
one byte of the input, so time and memory are bounded by the input's size.
"""

from typing import Any

from ...storage.chunks import Damage

Field = list[Any]
"""`[type, value]`, where the type decides what the value is."""
Struct = dict[int, Field]
_TRUE, _FALSE, _BYTE, _BINARY, _MAP, _STRUCT = 1, 2, 3, 8, 11, 12
_BOOLEANS, _INTEGERS, _LISTS = (_TRUE, _FALSE), (4, 5, 6), (9, 10)
_FIXED_SIZES = {_TRUE: 1, _FALSE: 1, _BYTE: 1, 7: 8, 13: 16}  # 7 is a double, and 13 a UUID
_DEEPEST = 32
_64_BITS = (1 << 64) - 1


class Incomplete(Damage):
    """The input ends inside a value."""


def read(data: bytes, start: int = 0) -> tuple[Struct, int]:
    """The struct at `start`, and the offset of its end. Raises `Damage` for bytes that are no struct."""
    parser = _Parser(data, start)
    try:
        return parser.struct(0), parser.at
    except IndexError:
        raise Incomplete("a Thrift value does not end") from None


def integer(struct: Struct, number: int) -> int:
    return int(_field(struct, number, _INTEGERS))


def member(struct: Struct, number: int) -> Struct:
    value: Struct = _field(struct, number, (_STRUCT,))
    return value


def members(struct: Struct, number: int) -> list[Struct]:
    item, items = _field(struct, number, _LISTS)
    if items and item != _STRUCT:
        raise Damage(f"Thrift field {number} is no list of structs")
    structs: list[Struct] = items
    return structs


def of_integer(value: int) -> Field:
    """A 64-bit field."""
    return [_INTEGERS[-1], value]


def of_members(structs: list[Struct]) -> Field:
    return [_LISTS[0], [_STRUCT, structs]]


def _field(struct: Struct, number: int, kinds: tuple[int, ...]) -> Any:
    if number not in struct or struct[number][0] not in kinds:
        raise Damage(f"Thrift field {number} is missing")
    return struct[number][1]


class _Parser:
    """Raises `IndexError` or `Incomplete` at the end of the data."""

    def __init__(self, data: bytes, at: int) -> None:
        self._data, self.at = data, at

    def struct(self, depth: int) -> Struct:
        # Every page header passes through here, so the common kinds are told apart without a call to `_value`.
        fields: Struct = {}
        data, number = self._data, 0
        while header := data[self.at]:
            self.at += 1
            step, kind = header >> 4, header & 15
            number = number + step if step else self._integer()
            if kind in _INTEGERS:
                zigzag = self._varint()
                fields[number] = [kind, zigzag >> 1 ^ -(zigzag & 1)]
            elif kind in _BOOLEANS:
                fields[number] = [kind, None]
            else:
                fields[number] = [kind, self._value(kind, depth + 1)]
        self.at += 1
        return fields

    def _value(self, kind: int, depth: int) -> object:
        if kind in _INTEGERS:
            return self._integer()
        if kind == _BINARY:
            return self._take(self._size())
        if kind in _FIXED_SIZES:
            return self._take(_FIXED_SIZES[kind])
        if depth > _DEEPEST:
            raise Damage("Thrift values are nested too deeply")
        if kind == _STRUCT:
            return self.struct(depth)
        if kind in _LISTS:
            size, item = divmod(self._byte(), 16)
            return [item, [self._value(item, depth + 1) for _ in range(self._size() if size == 15 else size)]]
        if kind == _MAP:
            start, size = self.at, self._size()
            key_and_value = divmod(self._byte(), 16) if size else ()
            for item in key_and_value * size:
                self._value(item, depth + 1)
            return self._data[start : self.at]
        raise Damage(f"{kind} is no Thrift type")

    def _byte(self) -> int:
        self.at += 1
        return self._data[self.at - 1]

    def _take(self, size: int) -> bytes:
        if size > len(self._data) - self.at:
            raise Incomplete("a Thrift value does not end")
        self.at += size
        return self._data[self.at - size : self.at]

    def _size(self) -> int:
        if (size := self._varint()) > len(self._data) - self.at:
            raise Incomplete("a Thrift value does not end")
        return size

    def _integer(self) -> int:
        zigzag = self._varint()
        return zigzag >> 1 ^ -(zigzag & 1)

    def _varint(self) -> int:
        data, at, value, shift = self._data, self.at, 0, 0
        while (byte := data[at]) > 0x7F:
            value |= (byte & 0x7F) << shift
            at, shift = at + 1, shift + 7
            if shift > 63:
                raise Damage("a Thrift integer is longer than 64 bits")
        self.at = at + 1
        return (value | byte << shift) & _64_BITS


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def write(value: Any, kind: int = _STRUCT) -> bytes:
    if kind in _INTEGERS:
        return _varint(value << 1 ^ value >> 63)
    if kind == _BINARY:
        return _varint(len(value)) + bytes(value)
    if kind in _LISTS:
        item, items = value
        return bytes([0xF0 | item]) + _varint(len(items)) + b"".join(write(each, item) for each in items)
    if kind != _STRUCT:
        return bytes(value or b"")
    fields = (bytes([member]) + write(number, _INTEGERS[0]) + write(v, member) for number, (member, v) in value.items())
    return b"".join(fields) + b"\0"
