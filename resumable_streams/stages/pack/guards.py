"""Noticing what `pack` would otherwise lose without a word: a column along the tokens, or a whole source."""

from collections import Counter
from collections.abc import Iterator, Sized
from typing import NoReturn, cast

from ...core.block import MAPPINGS, Block, Row
from ...ledger.counters import mix_names
from ...ledger.origins import Origin, error_at
from ..marks import ATTENTION_MASK, IGNORED_LABEL, MARKS, is_sequence
from .packing import Packing

_ENOUGH_MATCHES = 3
_MOST_ROWS_HELD = 64
_MOST_WITHOUT_LOSS = 200
_SCALARS = frozenset([str, int, float, type(None)])


class OtherColumns:
    """Refuses a column that has a value for each token, unless `pack` keeps it.

    An embedding of 768 numbers is as long as a document now and then. So a column counts as one along the tokens once
    it has been as long as they are in three rows, and in no row of another length.
    """

    def __init__(self, packing: Packing) -> None:
        self._column = packing.column
        self._harmless = {packing.column, ATTENTION_MASK, *packing.columns, *(MARKS if packing.labels else ())}
        self._matches: dict[str, list[Origin]] = {}

    def checked(self, blocks: Iterator[Block], *, from_start: bool) -> Iterator[Block]:
        """Rows wait while a column is in doubt, so that the refusal comes before a row without it."""
        held: list[Block] = []
        for block in blocks:
            for index, row in enumerate(block.rows):
                if isinstance(row, MAPPINGS) and not self._harmless.issuperset(row):
                    self._note(row, block, index)
            held.append(block)
            if not self._matches or sum(len(each.rows) for each in held) >= _MOST_ROWS_HELD:
                yield from held
                held = []
        if self._matches and from_start:  # there are no more rows to tell
            self._refuse(next(iter(self._matches)))
        yield from held

    def _note(self, row: Row, block: Block, index: int) -> None:
        tokens = row.get(self._column)
        for name, value in row.items():
            if name in self._harmless or type(value) in _SCALARS or not (is_sequence(value) and is_sequence(tokens)):
                continue
            if len(value) != len(cast(Sized, tokens)):
                self._harmless.add(name)
                self._matches.pop(name, None)
            elif len(value):
                self._matches.setdefault(name, []).append(block.origins[index])
                if len(self._matches[name]) == _ENOUGH_MATCHES:
                    self._refuse(name)

    def _refuse(self, name: str) -> NoReturn:
        problem = (
            "this runs along the tokens, and pack would drop it. Keep it with its padding value, as in "
            f"pack(..., columns={{{name!r}: 0}}), or call remove_columns({name!r}) before pack."
        )
        raise error_at(self._matches[name][0], problem, name)


def refusing_masked_sources(documents: Iterator[Block]) -> Iterator[Block]:
    """Rows without a loss are dropped, so a source whose masks are all 0 would vanish from the run."""
    learning: set[tuple[str, ...]] = set()
    masked: Counter[tuple[str, ...]] = Counter()
    for block in documents:
        for index, (tokens, labels, _) in enumerate(block.rows):
            if (labels is tokens and not masked) or (source := mix_names(block.origins[index])) in learning:
                continue
            if (labels != IGNORED_LABEL).any():
                learning.add(source)
                continue
            masked[source] += len(tokens) > 0
            if masked[source] == _MOST_WITHOUT_LOSS:
                problem = (
                    f"no token has a loss in this row, nor in the {_MOST_WITHOUT_LOSS - 1} of its source before it. "
                    "Check the labels and masks: a template without {% generation %} gives assistant_masks of zeros, "
                    "and tokenize_chat finds them. To go on, leave such rows out with a filter."
                )
                raise error_at(block.origins[index], problem, None)
        yield block
