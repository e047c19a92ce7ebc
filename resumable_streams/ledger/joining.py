"""Joining slices that lie side by side, and cutting them apart. Joining keeps states from growing."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import compress, pairwise

import numpy as np

from .bits import NO_BITS, Bits
from .slices import Share, Slice
from .tokens import UsedTokens

_NEAR = 1 << 15  # rows of each lane, between lanes that share a file
_SCALE = 1 << 30


def joined(slices: Iterable[Slice], size_of: Callable[[int], int]) -> list[Slice]:
    """The same rows in as few slices as possible, by file and byte. `size_of` gives a file's size."""
    by_file: dict[object, list[Slice]] = defaultdict(list)
    for slice_ in slices:
        by_file[slice_.file, slice_.order].append(_normal(slice_))
    result = []
    for group in by_file.values():
        if len(group) > 1:
            group.sort(key=lambda each: (each.hi, each.share or ()))
            group = _joined_ranges(map(_normal, _joined_shares(group)))
        for each in group:
            result.append(each.but(outer=None) if each.outer and each.outer[:2] == (0, size_of(each.file)) else each)
    return result


def _normal(slice_: Slice) -> Slice:
    """A slice that nobody has had a row of is not begun."""
    if slice_.order:
        return slice_.but(lo=slice_.start, at=0, row=slice_.start)
    if slice_.row or slice_.has_used_rows or slice_.share or not (slice_.place or slice_.reach):
        return slice_
    return slice_.but(place=None, at=0, reach=0)


def _joined_shares(slices: list[Slice]) -> list[Slice]:
    """Lanes that shared a file and are far apart in it stay apart, or one would have to read up to the other."""
    runs: list[list[Slice]] = []
    for slice_ in slices:
        run = runs[-1] if runs else []
        if run and _follows(run[-1], slice_) and abs(slice_.row - run[0].row) <= _NEAR * (len(run) + 1):
            run.append(slice_)
        else:
            runs.append([slice_])
    return [run[0] if len(run) == 1 else _as_one(run) for run in runs]


def _follows(left: Slice, right: Slice) -> bool:
    if not (left.share and right.share and left.share.hi == right.share.lo and left.share[2:] == right.share[2:]):
        return False
    return (left.hi, left.outer, left.rules) == (right.hi, right.outer, right.rules) and (
        left.lo == right.lo or bool(left.order)
    )


def _as_one(run: list[Slice]) -> Slice:
    slowest, done = min(run, key=lambda each: each.row), NO_BITS
    shares = [each.share for each in run if each.share]
    for slice_, share in zip(run, shares):
        passed = np.arange(slowest.row, slice_.row)
        done = done.union(Bits.of(passed[share.has(passed)])).union(Bits.parse(slice_.done))
    share = shares[0]._replace(hi=shares[-1].hi)
    tokens = tuple(each for slice_ in run for each in slice_.tokens)
    reach = stop_of(done, tokens) if slowest.order else max(each.reach for each in run)
    whole = slowest.but(share=None if share[:2] == (0, share.scale) else share)
    return whole.but(done=done.text(), tokens=tokens, reach=reach)


def stop_of(done: Bits, tokens: Iterable[tuple[int, UsedTokens]]) -> int:
    """The number after that of the last row that is done or partly used."""
    return max([done.stop, *(row + 1 for row, _ in tokens)])


def _joined_ranges(slices: Iterable[Slice]) -> list[Slice]:
    result: list[Slice] = []
    for right in slices:
        left = result[-1] if result else None
        if left and left.hi == right.lo and not (left.share or right.share or right.is_begun or left.rules):
            if left.outer == right.outer:
                result[-1] = left.but(hi=right.hi)
                continue
            # Edges inside an outer piece mean other rows inside a larger one.
            if (
                left.outer
                and right.outer == (right.lo, right.hi, left.outer[2])
                and left.outer[:2] == (left.lo, left.hi)
            ):
                result[-1] = left.but(hi=right.hi, outer=(left.lo, right.hi, left.outer[2]))
                continue
        result.append(right)
    return result


def cut(slice_: Slice, size: int) -> tuple[Slice, Slice] | None:
    """The first `size` bytes and the rest. The first part is longer if it has done rows beyond that."""
    byte = max(slice_.start + max(1, size), slice_.reach)
    if slice_.share or byte >= slice_.hi:
        return None
    rest = Slice(file=slice_.file, lo=byte, hi=slice_.hi, outer=slice_.outer, order=slice_.order)
    return slice_.but(hi=byte), rest.but(row=byte) if slice_.order else rest


def shared(slice_: Slice, weights: list[float]) -> list[Slice]:
    """Parts that read the same bytes and divide the rows by `weights`. There are fewer if the share is too narrow."""
    is_even = len(set(weights)) == 1
    share = slice_.share or Share(0, _SCALE, _SCALE, len(weights) if is_even else 1)
    width, sums = share.hi - share.lo, np.cumsum([0, *weights]).tolist()
    if is_even:
        offsets = [width * part // len(weights) for part in range(len(sums))]
    else:
        offsets = [round(width * each / sums[-1]) for each in sums]
    edges, done = sorted({share.lo + offset for offset in offsets}), Bits.parse(slice_.done).numbers()
    parts = [share._replace(lo=lo, hi=hi) for lo, hi in pairwise(edges)]
    # A part may keep the other parts' done rows too, and does if that is shorter, as a run of rows is.
    texts = [min(slice_.done, Bits.of(done[each.has(done)]).text(), key=len) for each in parts]
    rows = np.array([row for row, _ in slice_.tokens], np.int64)
    return [
        slice_.but(share=each, done=text, tokens=tuple(compress(slice_.tokens, each.has(rows))), reach=slice_.hi)
        for each, text in zip(parts, texts)
    ]
