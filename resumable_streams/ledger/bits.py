"""Sets of row numbers, or of file numbers, as bitmaps."""

import base64
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ..randomness import Indices

Mask = npt.NDArray[np.bool_]
_WORTH_COMPRESSING = 64  # bytes


class Bits(NamedTuple):
    """Bit i of `value` stands for the number `start + i`.

    >>> Bits.of([10, 12])
    Bits(start=10, value=5)
    >>> Bits.of([10, 12]).union(Bits.of([11])).numbers().tolist()
    [10, 11, 12]
    """

    start: int = 0
    value: int = 0

    @classmethod
    def of(cls, numbers: Indices | Sequence[int]) -> "Bits":
        array = np.asarray(numbers, np.int64)
        if not len(array):
            return NO_BITS
        start = int(array.min())
        mask = np.zeros(int(array.max()) - start + 1, bool)
        mask[array - start] = True
        return cls(start, int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little"))

    @property
    def stop(self) -> int:
        """The highest number plus one, or 0."""
        return self.start + self.value.bit_length() if self.value else 0

    @property
    def size(self) -> int:
        return self.value.bit_count()

    def union(self, other: "Bits") -> "Bits":
        if not (self.value and other.value):
            return self if self.value else other
        low, high = (self, other) if self.start <= other.start else (other, self)
        return Bits(low.start, low.value | high.value << high.start - low.start)

    def without(self, other: "Bits") -> "Bits":
        other = other.since(self.start)
        return Bits(self.start, self.value & ~(other.value << other.start - self.start)) if other.value else self

    def since(self, number: int) -> "Bits":
        return self if number <= self.start else Bits(number, self.value >> number - self.start)

    def mask(self, start: int, count: int) -> Mask:
        """Which of the `count` numbers from `start` on are in the set."""
        if start >= self.start:
            value = self.value >> start - self.start
        else:
            value = self.value << min(count, self.start - start)
        data = (value & (1 << count) - 1).to_bytes(-(-count // 8), "little")
        return np.unpackbits(np.frombuffer(data, np.uint8), count=count, bitorder="little").astype(bool)

    def numbers(self) -> Indices:
        return np.flatnonzero(self.mask(self.start, self.value.bit_length())) + self.start

    def text(self) -> str:
        """`120:40::Cg==` is the 40 numbers from 120 on, and then a bitmap in base64. `:z:` means it is compressed."""
        if not self.value:
            return ""
        zeros = (self.value & -self.value).bit_length() - 1
        value = self.value >> zeros
        ones = (value ^ value + 1).bit_length() - 1
        value >>= ones
        data, packing = value.to_bytes(-(-value.bit_length() // 8), "little"), ""
        if len(data) > _WORTH_COMPRESSING and 2 * value.bit_count() < len(data):
            data, packing = zlib.compress(data, 1), "z"
        return f"{self.start + zeros}:{ones}:{packing}:{base64.b64encode(data).decode()}"

    @classmethod
    def parse(cls, text: str) -> "Bits":
        if not text:
            return NO_BITS
        start, ones, packing, encoded = text.split(":")
        data = zlib.decompress(base64.b64decode(encoded)) if packing else base64.b64decode(encoded)
        return cls(int(start), (int.from_bytes(data, "little") + 1 << int(ones)) - 1)


NO_BITS = Bits()
