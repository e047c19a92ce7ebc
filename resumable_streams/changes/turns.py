"""What a change does with a shuffle by slices. The pass under way keeps its order, and added files get their own."""

from collections.abc import Sequence
from typing import NamedTuple

from ..ledger.joining import cut
from ..ledger.slices import Slice
from ..ledger.turns import Hand, redealt
from ..randomness import key_of
from ..sources.base import Divisible
from ..sources.files.layout import Layout

_FEWEST_CELLS = 2  # for each lane, of a new order
_UNALIGNED = 4
"""A part of a Parquet or Arrow file is cut by rows, and not between row groups. Larger slices waste less of those."""


class Dealt(NamedTuple):
    slices: list[Slice]
    """Those that are in no order, and have still to be dealt."""
    hands: list[list[Hand]]
    """For each new lane."""


def deal_turns(
    source: Divisible, slices: list[Slice], hands: Sequence[Hand], added: list[Slice], lanes: int, key: int
) -> Dealt:
    """For the remainder of all lanes. `added` is among its `slices`."""
    assert source.corpus
    dealt = Dealt([], [[] for _ in range(lanes)])
    # Without hands the pass was not in slices yet, or is nearly over.
    new = {each.file for each in (added if hands else slices) if source.slice_bytes}
    parts: list[Slice] = []
    for slice_ in slices:
        if slice_.file not in new or slice_.share or slice_.rules or not source.can_cut(slice_):
            dealt.slices.append(slice_)
        elif slice_.is_begun:
            head, *rest = cut(slice_, source.slice_bytes) or (slice_,)
            dealt.slices.append(head)
            parts += rest
        else:
            parts.append(slice_)
    if fresh := new_hands(source, parts, lanes, key):
        for own, hand in zip(dealt.hands, fresh):
            own.append(hand)
    else:
        dealt.slices.extend(parts)
    for again, spare in redealt(hands, lanes):
        dealt.slices.extend(each for turn in spare for each in source.corpus.slices_at(again[0].order, turn))
        for own, hand in zip(dealt.hands, again):
            own += [hand] if hand.length else []
    return dealt


def new_hands(source: Divisible, parts: list[Slice], lanes: int, key: int) -> list[Hand]:
    """Of an order over these parts. None if they are too few for one."""
    corpus, size = source.corpus, source.slice_bytes
    assert corpus
    if not (corpus.reader.offsets_are_bytes or all(map(corpus.is_whole, parts))):
        size *= _UNALIGNED
    layout = Layout(sorted(parts, key=lambda each: (each.file, each.lo)), corpus.whole_files)
    if not size or layout.size < _FEWEST_CELLS * size * lanes:
        return []
    order = layout.order(key_of(key, layout.text()), size, lanes, even=True)
    return [Hand(order=order, lanes=lanes, number=number) for number in range(lanes)]
