"""The whole rows of a source of files, by their addresses."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

from ...core.block import Row
from ...core.equality import same
from ...core.position import Position
from ...errors import BadDataError, DataChangedError, ResumableError, ResumableWarning, bad_data, warn
from ...formats.base import Anchor, Extent, InferredFormat, Reader, Visit
from ...formats.columns import ALL_COLUMNS
from ...formats.values import MisfitError
from ...ledger.origins import Address
from ...storage.settings import Shard, redact
from ..config import ALL_ROWS
from ..fetching import Fetcher
from ..ranges import Ranges
from .anchor import files_open_at
from .corpus import Corpus
from .seeking import Found, records_in, rows_at

Decoding = Callable[[list[Row]], list[Row]]

_ROWS_COMPARED = 64  # one row alone may be the same by chance
_inferred: WeakKeyDictionary[Corpus, InferredFormat] = WeakKeyDictionary()


class FilesFetcher(Fetcher):
    def __init__(self, corpus: Corpus, decoding: Decoding | None) -> None:
        self._corpus, self._given_reader, self._decoding = corpus, corpus.given_reader, decoding
        shards = corpus.files.shards
        self.files: dict[str, list[Shard]] = {}
        """All that is read from one archive has the same name."""
        for shard in shards:
            self.files.setdefault(redact(shard.url) or shard.name, []).append(shard)
        has_own_names = len(self.files) == len(shards) and all(shard.url for shard in shards)
        self.is_addressable = self._given_reader.seeks or has_own_names
        self._restarts: dict[str, list[Anchor]] = {}
        """By the names that positions give to files."""

    def note_position(self, position: Position) -> None:
        for opened in files_open_at(position):
            if "restart" in opened["place"]:  # a compressed file can be entered nowhere else
                self._restarts.setdefault(opened["file"], []).append(opened["place"])

    def rows(self, file: str, addresses: Collection[Address]) -> Iterator[tuple[Address, Row]]:
        offsets = {self._given_reader.offset_of(each.offset, each.batch): each for each in addresses}
        wanted = sorted(offset for offset in offsets if offset is not None)
        if not wanted:
            return
        for shard in self.files[file]:
            rows = self._of_file(file, shard, wanted) if shard.url else self._of_code(shard, wanted)
            yield from ((offsets[offset], self.decoded(row, offsets[offset])) for offset, row in rows.items())

    def offsets(self, file: str, addresses: Sequence[Address]) -> list[int | None]:
        return [self._given_reader.offset_of(each.offset, each.batch) for each in addresses]

    def has_path(self, file: str) -> bool:
        return bool(self.files[file][0].url)

    def is_cheap(self, file: str) -> bool:
        return all(map(self._given_reader.splits, self.files[file]))

    def is_ambiguous(self, file: str) -> bool:
        return len(self.files[file]) > 1 and not self._given_reader.seeks

    def rows_in(self, shard: Shard, ranges: Ranges, restarts: Sequence[Anchor]) -> Iterator[tuple[Address, Row]]:
        """Those with these offsets. Bad records are logged and passed."""
        file, whole = redact(shard.url) or shard.name, Extent(shard, 0, shard.size, random_key=0)
        if self._reader.splits(shard) and not self._reader.offsets_are_bytes:  # so that the footer is fetched once
            whole = whole._replace(visit=Visit(self._corpus.files.known.of(shard, self._reader.store), 0, 0))
        for records in records_in(self._reader, whole, ranges, restarts):
            for offset, row in zip(records.offsets(), records.rows):
                address = Address(file, **self._reader.origin(offset))
                yield address, self.decoded(row, address)

    def _of_file(self, file: str, shard: Shard, offsets: list[int]) -> dict[int, Row]:
        """Columns that the stream never reads may be damaged, where the others are sound."""
        extent, is_pruned = Extent(shard, 0, shard.size), self._given_reader.wanted != ALL_COLUMNS
        restarts = self._restarts.get(self._corpus.files.summary["root"] + shard.name, [])
        try:
            found = rows_at(self._reader, extent, offsets, restarts)
        except DataChangedError as error:  # its own remedy is for a resume
            raise DataChangedError(
                f"{file} has changed or is gone, so its origins no longer lead to their rows. Restore the file as the "
                "run read it."
            ) from error
        except BadDataError:
            if not is_pruned:
                raise
            found = Found({}, set(offsets))
        rows, bad = found
        if bad and is_pruned:
            narrow = replace(self._reader, wanted=self._given_reader.wanted)
            pruned, bad = rows_at(narrow, extent, sorted(bad), restarts)
            if pruned:
                warn(
                    f"{len(pruned)} rows of {file} are damaged in a column that the stream drops. In those rows, the "
                    "dropped columns are missing or None."
                )
            rows |= pruned
        if bad:
            problem = "the record is damaged, so the stream gives no row for it. The log has the cause."
            raise bad_data(file, min(bad), problem, place=self._reader.place(min(bad)))
        return rows

    def _of_code(self, shard: Shard, offsets: list[int]) -> dict[int, Row]:
        """A generator gets other random numbers on each pass, and an iterable gets the epoch. An origin has neither."""
        extent = Extent(shard, 0, shard.size, random_key=0)
        if self._corpus.config.rows != ALL_ROWS:  # under `take` and `skip`, every pass is this one
            return rows_at(self._reader, extent, offsets).rows
        compared = sorted({*offsets, *range(_ROWS_COMPARED)})
        one, other = (
            rows_at(self._reader, each, compared).rows for each in (extent, extent._replace(random_key=1, epoch=1))
        )
        if not same(one, other, if_unknown=True):
            raise ResumableError(
                f"{shard.name} gives other rows with other random numbers or in another epoch, so an origin does not "
                "tell which row it was. Use stream.documents, which runs the step again."
            )
        return {offset: one[offset] for offset in offsets if offset in one}

    @cached_property
    def _reader(self) -> Reader:
        corpus, rules = self._corpus, self._corpus.reader.rules
        reader = replace(self._given_reader.with_all_columns(), skip_bad=True)
        if corpus.facts and (self._given_reader.wanted == ALL_COLUMNS or rules == 1):
            return reader.with_inferred(corpus.facts.get("format", {})).following(rules)
        if corpus not in _inferred:
            first = next((shard for shard in corpus.files.shards if shard.size), None)
            with warnings.catch_warnings():  # they are about resuming, and the stream gives them
                warnings.simplefilter("ignore", ResumableWarning)
                _inferred[corpus] = reader.infer(first) if first and reader.seeks else {}
        return reader.with_inferred(_inferred[corpus])

    def decoded(self, row: Row, address: Address) -> Row:
        try:
            return self._decoding([row])[0] if self._decoding else row
        except MisfitError as misfit:
            place = self._place(address)
            raise bad_data(address.file, address.offset, misfit.problem, column=misfit.column, place=place) from misfit

    def lacks(self, address: Address) -> str:
        if not (place := self._place(address)):
            return f'{self._given_reader.name} has origins {"with" if address.batch is None else "without"} a "batch"'
        return f"no row starts at {place}, which is inside a row, left out by the source's options, or past the end"

    def _place(self, address: Address) -> str | None:
        offset = self._given_reader.offset_of(address.offset, address.batch)
        return None if offset is None else self._given_reader.place(offset)
