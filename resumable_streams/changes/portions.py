"""Joining portions that lie side by side, and cutting them apart. Joining keeps states from growing."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np

from ..ledger.bits import NO_BITS, Bits
from ..ledger.slices import Portion, Share

_NEAR = 1 << 15  # rows of each lane, between lanes that share a file
_SCALE = 1 << 30


def joined(portions: Iterable[Portion], size_of: Callable[[int], int]) -> list[Portion]:
    """The same rows in as few portions as possible, by file and byte. `size_of` gives a file's size."""
    by_file: dict[object, list[Portion]] = defaultdict(list)
    for portion in portions:
        by_file[portion.file, portion.order].append(_normal(portion))
    result = []
    for group in by_file.values():
        if len(group) > 1:
            group.sort(key=lambda each: (each.hi, each.share or ()))
            group = _joined_ranges(map(_normal, _joined_shares(group)))
        for each in group:
            result.append(each.but(outer=None) if each.outer and each.outer[:2] == (0, size_of(each.file)) else each)
    return result


def _normal(portion: Portion) -> Portion:
    """A portion that nobody has had a row of is not begun."""
    if portion.order:
        return portion.but(lo=portion.start, at=0, row=portion.start)
    if portion.row or portion.done or portion.share or not (portion.place or portion.reach):
        return portion
    return portion.but(place=None, at=0, reach=0)


def _joined_shares(portions: list[Portion]) -> list[Portion]:
    """Lanes that shared a file and are far apart in it stay apart, or one would have to read up to the other."""
    runs: list[list[Portion]] = []
    for portion in portions:
        run = runs[-1] if runs else []
        if run and _follows(run[-1], portion) and abs(portion.row - run[0].row) <= _NEAR * (len(run) + 1):
            run.append(portion)
        else:
            runs.append([portion])
    return [run[0] if len(run) == 1 else _as_one(run) for run in runs]


def _follows(left: Portion, right: Portion) -> bool:
    if not (left.share and right.share and left.share.hi == right.share.lo and left.share[2:] == right.share[2:]):
        return False
    return (left.hi, left.outer, left.rules) == (right.hi, right.outer, right.rules) and (
        left.lo == right.lo or bool(left.order)
    )


def _as_one(run: list[Portion]) -> Portion:
    slowest, done = min(run, key=lambda each: each.row), NO_BITS
    shares = [each.share for each in run if each.share]
    for portion, share in zip(run, shares):
        passed = np.arange(slowest.row, portion.row)
        done = done.union(Bits.of(passed[share.has(passed)])).union(Bits.parse(portion.done))
    share = shares[0]._replace(hi=shares[-1].hi)
    reach = done.stop if slowest.order else max(each.reach for each in run)
    return slowest.but(share=None if share[:2] == (0, share.scale) else share, done=done.text(), reach=reach)


def _joined_ranges(portions: Iterable[Portion]) -> list[Portion]:
    result: list[Portion] = []
    for right in portions:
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


def cut(portion: Portion, size: int) -> tuple[Portion, Portion] | None:
    """The first `size` bytes and the rest. The first part is longer if it has done rows beyond that."""
    byte = max(portion.start + max(1, size), portion.reach)
    if portion.share or byte >= portion.hi:
        return None
    rest = Portion(file=portion.file, lo=byte, hi=portion.hi, outer=portion.outer, order=portion.order)
    return portion.but(hi=byte), rest.but(row=byte) if portion.order else rest


def shared(portion: Portion, weights: list[float]) -> list[Portion]:
    """Parts that read the same bytes and divide the rows by `weights`. There are fewer if the share is too narrow."""
    is_even = len(set(weights)) == 1
    share = portion.share or Share(0, _SCALE, _SCALE, len(weights) if is_even else 1)
    width, sums = share.hi - share.lo, np.cumsum([0, *weights]).tolist()
    offsets = (
        [width * part // len(weights) for part in range(len(sums))]
        if is_even
        else [round(width * each / sums[-1]) for each in sums]
    )
    edges, done = sorted({share.lo + offset for offset in offsets}), Bits.parse(portion.done).numbers()
    parts = [share._replace(lo=lo, hi=hi) for lo, hi in pairwise(edges)]
    # A part may keep the other parts' done rows too, and does if that is shorter, as a run of rows is.
    texts = [min(portion.done, Bits.of(done[each.has(done)]).text(), key=len) for each in parts]
    return [portion.but(share=each, done=text, reach=portion.hi) for each, text in zip(parts, texts)]
