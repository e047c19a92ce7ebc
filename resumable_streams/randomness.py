"""Randomness as a pure function of keys. The arithmetic is our own, so no library upgrade can change an order."""

import copy
import pickle
import random
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import xxhash

_numpy: Any = np.random  # its stubs hide the bit generator's accessors
_MASK = (1 << 64) - 1
GOLDEN = 0x9E3779B97F4A7C15
Indices = npt.NDArray[np.int64]


def key_of(*parts: int | str | None) -> int:
    return xxhash.xxh64_intdigest("\0".join(map(str, parts)).encode(errors="surrogatepass"))


def _scramble(key: int, counter: Any) -> Any:
    """SplitMix64's output number `counter`, for an int or a uint64 array."""
    x = (counter * GOLDEN + key) & _MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _MASK
    return x ^ x >> 31


def uniform(key: int, counter: int) -> float:
    return float(_scramble(key, counter) >> 11) / (1 << 53)


def uniforms(key: int, first: int, count: int) -> npt.NDArray[np.float64]:
    """`uniform` for `count` counters from `first` on."""
    scrambled = _scramble(key, np.arange(first, first + count, dtype=np.uint64))
    return np.asarray(scrambled >> 11, np.float64) / (1 << 53)


def below(key: int, counter: int, stop: int) -> int:
    return int(_scramble(key, counter) % stop)


def spread(key: int, turn: int, count: int) -> int:
    """A keyed permutation of range(count) that puts 2 turns in a row into different halves, 4 into different quarters.

    It is bit reversal, for any count and with a hashed flip at each level.

    >>> sorted(spread(7, turn, 100) // 25 for turn in range(8, 12))
    [0, 1, 2, 3]
    """
    start = 0
    while count > 1:
        own = count + 1 - (turn & 1) >> 1  # the even turns have the larger half
        if (turn ^ _scramble(key ^ count, start)) & 1:
            start += count - own
        count, turn = own, turn >> 1
    return start


def stratified_permutation(key: int, size: int, strata: int) -> Indices:
    """A random order of range(size) in which every run of `strata` holds one index of each residue."""
    indices = np.arange(size, dtype=np.uint64)
    by_stratum = np.lexsort((_scramble(key, indices), indices % np.uint64(strata)))
    residues = by_stratum % strata
    rank = np.empty(size, dtype=np.int64)
    rank[by_stratum] = np.arange(size) - np.searchsorted(residues, residues)
    return np.lexsort((_scramble(key_of(key), indices), rank))


def permute(key: int, indices: Indices, size: int) -> Indices:
    """Where a keyed permutation of range(size) sends `indices`: a Feistel network with cycle walking."""
    if size == 1:
        return indices
    half = max(3, ((size - 1).bit_length() + 1) // 2)
    keys, mask = [key_of(key, turn) for turn in range(6)], (1 << half) - 1

    def step(values: Any) -> Any:
        left, right = values >> half, values & mask
        for round_key in keys:
            left, right = right, left ^ _scramble(round_key, right) & mask
        return left << half | right

    # A walk can take 64 steps in the smallest network, and a step costs as much for one value as for all of them.
    table = step(np.arange(1 << 2 * half, dtype=np.uint64)) if half <= 4 else None
    values: Any = indices.astype(np.uint64)
    todo = np.ones(len(values), dtype=bool)
    while todo.any():
        values[todo] = step(values[todo]) if table is None else table[values[todo]]
        todo = values >= size
    return np.asarray(values, dtype=np.int64)


class Generators:
    """A private state for the global generators of `random`, NumPy and torch."""

    def __init__(self, key: int, mersenne: bool) -> None:
        self._key, self._mersenne = key, mersenne
        self._state: _Captured | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Go on from where the last use stopped."""
        with seeded(self._key, self._mersenne):
            if self._state:
                _restore(self._state)
            yield
            state = _capture()
            self._state = state._replace(bit_generator=copy.deepcopy(state.bit_generator))


class Draws:
    seen = False


class _Noting(threading.local):
    active: tuple[Draws, ...] = ()


_noting = _Noting()
_SMALL_BIT_GENERATOR = np.random.PCG64(0)
_spare_bit_generators: list[np.random.MT19937] = []  # making one costs as much as all the rest of a seeding


@contextmanager
def seeded(key: int, mersenne: bool) -> Iterator[None]:
    """Seed the global generators around a user's function, and put them back after.

    NumPy's own is a Mersenne Twister. Without `mersenne` the function gets PCG64, as in the first release.
    """
    outer = _capture(with_numpys_key=False)
    twister = _spare_bit_generators.pop() if _spare_bit_generators else np.random.MT19937(0)
    try:
        random.seed(key)
        _numpy.set_bit_generator(twister if mersenne else np.random.PCG64(key))
        if mersenne:
            np.random.seed([key & 0xFFFFFFFF, key >> 32])
        torch.default_generator.manual_seed(key)
        before = _fingerprint() if _noting.active else None
        yield
        if before and before != _fingerprint():
            for draws in _noting.active:
                draws.seen = True
    finally:
        _restore(outer)
        _spare_bit_generators.append(twister)


@contextmanager
def noting_draws() -> Iterator[Draws]:
    """Tells whether a function under `seeded` has drawn from the generators, or seeded them, in this thread."""
    _noting.active = (*_noting.active, draws := Draws())
    try:
        yield draws
    finally:
        _noting.active = _noting.active[:-1]


def _fingerprint() -> tuple[object, ...]:
    python, _, numpy, of_torch = _capture()
    return python, pickle.dumps(numpy), of_torch.numpy().tobytes()


class _Captured(NamedTuple):
    python: tuple[object, ...]
    bit_generator: np.random.BitGenerator
    numpy: Mapping[str, object]
    torch: torch.Tensor


def _capture(*, with_numpys_key: bool = True) -> _Captured:
    """A bit generator that is only put aside needs no copy of its key, which takes most of the time of a seeding."""
    numpy = np.random.get_state(legacy=False) if with_numpys_key or _has_spare_normal() else {"has_gauss": 0}
    return _Captured(random.getstate(), _numpy.get_bit_generator(), numpy, torch.default_generator.get_state())


def _has_spare_normal() -> bool:
    """NumPy tells that only with the state of its bit generator, so one with a small state stands in."""
    owner = _numpy.get_state.__self__
    real, owner._bit_generator = owner._bit_generator, _SMALL_BIT_GENERATOR
    try:
        return bool(owner.get_state(legacy=False)["has_gauss"])
    finally:
        owner._bit_generator = real


def _restore(state: _Captured) -> None:
    random.setstate(state.python)
    _numpy.set_bit_generator(state.bit_generator)
    if state.numpy["has_gauss"]:  # the spare normal variate is all that the bit generator does not hold
        _numpy.set_state(state.numpy)
    torch.default_generator.set_state(state.torch)
