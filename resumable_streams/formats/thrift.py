"""Thrift's compact protocol, without a schema: enough to read page headers and to edit a Parquet footer.

A struct is {field id: [type, value]} and a list is [item type, items].
"""

import io
from typing import Any

Struct = dict[int, list[Any]]
_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, 7, 8, 9, 12
_INTEGERS = (4, 5, 6)


def _read_varint(source: io.BytesIO) -> int:
    value = shift = 0
    while (byte := source.read(1)[0]) & 0x80:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
    return value | byte << shift


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def read(source: io.BytesIO, kind: int = _STRUCT) -> Any:
    """Raises IndexError when `source` ends too soon."""
    if kind in _INTEGERS:
        zigzag = _read_varint(source)
        return zigzag >> 1 ^ -(zigzag & 1)
    if kind in (_TRUE, _FALSE, _BYTE, _DOUBLE):
        return source.read(8 if kind == _DOUBLE else 1)
    if kind == _BINARY:
        return source.read(_read_varint(source))
    if kind == _LIST:
        size, item = divmod(source.read(1)[0], 16)
        return [item, [read(source, item) for _ in range(_read_varint(source) if size == 15 else size)]]
    if kind != _STRUCT:
        raise ValueError(f"unknown Thrift type {kind}")
    fields: Struct = {}
    number = 0
    while header := source.read(1)[0]:
        step, member = divmod(header, 16)
        number = number + step if step else read(source, _INTEGERS[0])
        fields[number] = [member, None if member in (_TRUE, _FALSE) else read(source, member)]
    return fields


def write(value: Any, kind: int = _STRUCT) -> bytes:
    if kind in _INTEGERS:
        return _varint(value << 1 ^ value >> 63)
    if kind == _BINARY:
        return _varint(len(value)) + bytes(value)
    if kind == _LIST:
        item, items = value
        return bytes([0xF0 | item]) + _varint(len(items)) + b"".join(write(each, item) for each in items)
    if kind != _STRUCT:
        return bytes(value or b"")
    fields = (bytes([member]) + write(number, _INTEGERS[0]) + write(v, member) for number, (member, v) in value.items())
    return b"".join(fields) + b"\0"
