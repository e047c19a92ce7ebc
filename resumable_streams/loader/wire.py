"""Pickling rows and batches to send them to another process."""

import io
import pickle
from typing import Any, NamedTuple

import torch

_AS_ARRAYS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool, torch.float32, torch.float64)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        # torch would pass each tensor through torch.save or a shared-memory file, at many times the cost.
        if type(value) is torch.Tensor and value.dtype in _AS_ARRAYS and value.is_cpu and not value.requires_grad:
            return (torch.from_numpy, (value.numpy(),)) if value.layout is torch.strided else NotImplemented
        return NotImplemented


def dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


loads = pickle.loads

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
        super().__init__(buffer, protocol=pickle.HIGHEST_PROTOCOL)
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
