"""Pickling rows and batches to send them to another process."""

import copyreg
import io
import pickle
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from .default_collation import equal_arrays

_AS_ARRAYS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool, torch.float32, torch.float64)


def _reduce_tensor(value: torch.Tensor) -> Any:
    """torch would pass each tensor through torch.save or a shared-memory file, at many times the cost."""
    if value.dtype in _AS_ARRAYS and value.is_cpu and not value.requires_grad and value.layout is torch.strided:
        return torch.from_numpy, (value.numpy(),)
    return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


class _Pickler(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO) -> None:
        self.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
        super().__init__(buffer, protocol=pickle.HIGHEST_PROTOCOL)


def dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


loads = pickle.loads

_INT64, _NARROW = np.dtype(np.int64), (np.iinfo(np.uint16), np.iinfo(np.int32))


class _Columns(NamedTuple):
    """Arrives as the list of rows that it was made of."""

    tables: dict[str, npt.NDArray[np.integer[Any]]]

    def __reduce__(self) -> tuple[object, ...]:
        return _rows_of, (self.tables,)


def by_column(rows: list[Any]) -> Any:
    """Packed rows travel as one narrow array for each column. Other rows are given back as they are."""
    if len(rows) < 2 or not (columns := equal_arrays(rows)):
        return rows
    if any(arrays[0].dtype is not _INT64 or arrays[0].ndim != 1 or not len(arrays[0]) for arrays in columns.values()):
        return rows
    tables = {name: np.concatenate(arrays).reshape(len(rows), -1) for name, arrays in columns.items()}
    return _Columns({name: _narrowed(table) for name, table in tables.items()})


def _narrowed(table: npt.NDArray[np.int64]) -> npt.NDArray[np.integer[Any]]:
    least, most = table.min(), table.max()
    return next((table.astype(kind.dtype) for kind in _NARROW if kind.min <= least and most <= kind.max), table)


def _rows_of(tables: dict[str, npt.NDArray[np.integer[Any]]]) -> list[dict[str, npt.NDArray[np.int64]]]:
    return [dict(zip(tables, values)) for values in zip(*(table.astype(np.int64) for table in tables.values()))]


_LONG = 1024  # characters


class Packet(NamedTuple):
    data: bytes
    """A pickle in which numbers stand for the long strings."""
    new: dict[int, str]
    """Those of the strings that the packet before did not have."""


class Sender:
    """Packs a series of values that share long strings, as a lane's positions share their windows.

    A string is sent once for as long as each packet has it. One `Receiver` must unpack all packets, in their order.
    """

    def __init__(self) -> None:
        self._sent: dict[int, str] = {}  # holding the strings keeps their ids from being used again

    def pack(self, value: object) -> Packet:
        pickler = _PicklerOfPackets(buffer := io.BytesIO())
        pickler.dump(value)
        before, self._sent = self._sent, pickler.strings
        return Packet(buffer.getvalue(), {key: text for key, text in self._sent.items() if key not in before})


class Receiver:
    def __init__(self) -> None:
        self._known: dict[int, str] = {}

    def unpack(self, packet: Packet) -> Any:
        unpickler = _UnpicklerOfPackets(packet.data, self._known | packet.new)
        value = unpickler.load()
        self._known = unpickler.strings
        return value


class _PicklerOfPackets(_Pickler):
    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer)
        self.strings: dict[int, str] = {}

    def persistent_id(self, value: object) -> int | None:
        if type(value) is str and len(value) >= _LONG:
            self.strings[id(value)] = value
            return id(value)
        return None


class _UnpicklerOfPackets(pickle.Unpickler):
    def __init__(self, data: bytes, known: dict[int, str]) -> None:
        super().__init__(io.BytesIO(data))
        self._known = known
        self.strings: dict[int, str] = {}

    def persistent_load(self, key: int) -> str:
        return self.strings.setdefault(key, self._known[key])
