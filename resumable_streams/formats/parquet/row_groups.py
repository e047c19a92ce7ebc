"""Fetching the wanted rows of a Parquet file's row groups in bounded memory."""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

import pyarrow as pa

from ...storage.background import Task
from ...storage.chunks import Damage
from ...storage.file import FIRST_READ, File
from ...storage.ranges import Ranges
from .decoding import Decoder, View
from .footer import ColumnChunk, Footer, Span
from .pages import PageWatcher, SavedPage
from .seek import Entry, enter
from .sizes import decoded_size

# A row group of up to this size is fetched in one piece, even by a resume.
_SMALL_GROUP = 2 << 20
# Seeking to a page is worth its requests when it passes over this many bytes of one column.
_WORTH_SEEKING = 1 << 20
_BATCH_BYTES = 1 << 20
_MOST_BATCHES_A_TABLE = 4
# Each column of a table has a fixed cost. Beyond this many columns tables widen, or that cost would grow as a square.
_WIDE = 512
# This many row groups are decoded in the background while one is being used.
_GROUPS_AHEAD = 2
_MOST_DECODED = 32 << 20
_DECODED_AT_ONCE = 8 << 20
# The requests for this many columns run side by side, so joining them would only add a round trip.
_FEW_COLUMNS = 16
Pages = dict[str, SavedPage]  # by the number of the leaf column


class Wanted(NamedTuple):
    group: int
    first_row: int
    """The file's number for the group's first row."""
    rows: range
    """The wanted rows, by their numbers in the group."""


class Start(NamedTuple):
    """What an anchor knows about the first wanted group."""

    pages: Pages
    whole: bool = False
    """Whether the run that saved the anchor would have fetched the group in one piece."""
    counted: bool = False
    """Whether that run gave rows of the group. If so, its pages' counts have been checked already."""


class Part(NamedTuple):
    """A table of consecutive rows, with what an anchor after it should record."""

    row: int
    """The file's number for the table's first row."""
    table: pa.Table
    after: Start


class _Group(NamedTuple):
    want: Wanted
    chunks: list[ColumnChunk]
    size: int
    whole: bool
    """Whether to fetch the group in one piece, which saves a request for each column. Otherwise each column is
    streamed.
    """
    damage: Damage | None = None
    """Damage in the group's part of the footer. It is raised only when the reading reaches the group."""

    @property
    def is_streamed_by_a_resume(self) -> bool:
        return self.whole and self.size > _SMALL_GROUP


class Groups:
    """Reads some columns of one file's row groups."""

    def __init__(self, file: File, footer: Footer, columns: Sequence[str], *, sized: bool) -> None:
        """Without `sized`, the size of tables depends only on the bytes that the footer gives for the group."""
        self._file, self._footer, self._columns, self._sized = file, footer, list(columns), sized
        self._run = Ranges(file, [])

    def fetch_at_once(self, wanted: Sequence[Wanted], most: int) -> None:
        """The first groups, until they have `most` bytes. One that is streamed ends them."""
        ranges, size = [], 0
        with suppress(Damage):  # it is raised when the reading reaches the group
            for want in wanted if self._file.backend.remote else ():
                chunks = self._footer.chunks(want.group, set(self._columns))
                group_size = sum(chunk.stop - chunk.start for chunk in chunks)
                if size >= most or group_size > _SMALL_GROUP:
                    break
                ranges += [(chunk.start, chunk.stop) for chunk in chunks]
                size += group_size
        self._file.hold(ranges)

    def parts(self, wanted: Sequence[Wanted], start: Start) -> Iterator[Part]:
        read_ahead = self._file.read_ahead
        started: dict[int, Iterator[pa.Table]] = {}
        self._note_window(wanted)
        for group, upcoming in self._with_upcoming(wanted, start):
            if group.damage:
                raise group.damage
            has_room = (_GROUPS_AHEAD + 1) * sum(chunk.decoded_size for chunk in group.chunks) <= read_ahead.allowance
            ahead = _GROUPS_AHEAD if read_ahead.flowing and read_ahead.alone and has_room else 0
            for later in takewhile(lambda each: each.whole, [group, *islice(upcoming, ahead)]):
                if later.want.group not in started:
                    started[later.want.group] = self._whole(later, eagerly=bool(ahead))
            want = group.want
            tables, watchers = (
                (started.pop(want.group), []) if group.whole else self._streamed(want, group.chunks, start)
            )
            # Damage in a group that is fetched whole is found before its first row, but in a streamed group perhaps
            # only after some rows. To give the same rows, a resume at a group's edge must fetch it as this run will, so
            # the anchor records `whole`. Once the group has passed its checks, an empty part gives an anchor without
            # it.
            start = Start({}, whole=bool(upcoming) and upcoming[0].is_streamed_by_a_resume)
            row = want.rows.start
            for table in tables:
                if row == want.rows.start and group.is_streamed_by_a_resume:
                    yield Part(want.first_row + row, table.slice(0, 0).select(self._columns), Start({}))
                stop = row + len(table)
                for watcher in watchers:
                    watcher.check_rows(stop)
                after = Start(self._pages_at(stop, watchers)) if stop < want.rows.stop else start
                yield Part(want.first_row + row, table.select(self._columns), after)
                row = stop

    def _note_window(self, wanted: Sequence[Wanted]) -> None:
        """Tell the read-ahead how many bytes hold the rows that a resume needs, so that it asks for them at once."""
        read_ahead = self._file.read_ahead
        with suppress(Damage):  # it is raised when the reading reaches the group
            for want in wanted:
                if not (rows := min(len(want.rows), read_ahead.window_rows)):
                    return
                read_ahead.window_rows -= rows
                size = sum(chunk.stop - chunk.start for chunk in self._footer.chunks(want.group, set(self._columns)))
                is_large = size > 2 * read_ahead.most_ahead or (want is wanted[0] and size > _SMALL_GROUP)
                read_ahead.window_bytes += size * rows // self._footer.group_rows[want.group] if is_large else size

    def _with_upcoming(self, wanted: Sequence[Wanted], start: Start) -> Iterator[tuple[_Group, deque[_Group]]]:
        """Each group, with as many of the next ones as may be read ahead. A file can have thousands."""
        read_ahead = self._file.read_ahead
        upcoming: deque[_Group] = deque()
        size = 0
        for number, want in enumerate(wanted):
            # A resume may need only the end of the first group, so that one is fetched whole only if small.
            upcoming.append(self._describe(want, 2 * read_ahead.most_ahead if number or start.whole else _SMALL_GROUP))
            size += upcoming[-1].size
            reach = max(read_ahead.ahead, read_ahead.window_left) + read_ahead.request
            while len(upcoming) > _GROUPS_AHEAD and size - upcoming[0].size > reach:
                size -= upcoming[0].size
                yield upcoming.popleft(), upcoming
        while upcoming:
            yield upcoming.popleft(), upcoming

    def _describe(self, want: Wanted, largest_whole: int) -> _Group:
        try:
            chunks = self._footer.chunks(want.group, set(self._columns))
        except Damage as damage:
            return _Group(want, [], 0, whole=False, damage=damage)
        size = sum(chunk.stop - chunk.start for chunk in chunks)
        if size <= largest_whole:
            self._run.extend((chunk.start, chunk.stop) for chunk in chunks)
        return _Group(want, chunks, size, whole=size <= largest_whole)

    def _pages_at(self, row: int, watchers: list[PageWatcher]) -> Pages:
        pages = {watcher.chunk: watcher.page_for(row) for watcher in watchers}
        return {
            str(chunk.leaf): page
            for chunk, page in pages.items()
            if page and page[2] and chunk.stop - chunk.start > _WORTH_SEEKING and self._footer.is_top_level(chunk)
        }

    def _step(self, want: Wanted, decoded_bytes: int, columns: int) -> int:
        """How many rows make a table, if `columns` are read and take `decoded_bytes` in the whole group.

        Damage loses the whole table in which it is met. So this depends on the file alone, and never on where the
        reading began or on what else the process reads.
        """
        group = self._footer.metadata.row_group(want.group)

        def rows_in_a_batch(size: int, width: int) -> int:
            return int(_BATCH_BYTES * group.num_rows * max(_WIDE, width) // _WIDE // max(1, size))

        usual = max(16, min(4096, rows_in_a_batch(group.total_byte_size, group.num_columns if self._sized else 0)))
        if not self._sized:
            return usual
        return max(1, min(usual, rows_in_a_batch(decoded_bytes // _MOST_BATCHES_A_TABLE, columns)))

    def _whole(self, group: _Group, eagerly: bool) -> Iterator[pa.Table]:
        want, chunks = group.want, group.chunks
        if not chunks:
            return _without_columns(want.rows, self._step(want, 0, 0))
        self._run.start(group.size)
        held = {chunk: self._run.read(chunk.stop - chunk.start) for chunk in chunks}
        try:
            # The checks run here, because on the decoding thread each step in Python would wait for the GIL.
            decoder = self._checked(want, held)
        except Damage as damage:
            return _raising(damage)
        size = sum(decoded_size(chunk, partial(_head_of, data)) for chunk, data in held.items())
        step = self._step(want, size, len(chunks))
        if eagerly and size <= min(_MOST_DECODED, self._file.read_ahead.allowance // _GROUPS_AHEAD):
            return decoder.tables(want.rows, step, "in background")
        return decoder.tables(want.rows, step, "at once" if size <= _DECODED_AT_ONCE else "as needed")

    def _checked(self, want: Wanted, chunks: dict[ColumnChunk, bytes]) -> Decoder:
        held = {}
        for chunk, data in chunks.items():
            watcher = PageWatcher(self._file, chunk, [(chunk.start, chunk.stop)], 0, None)
            held[chunk.start] = watcher.see(data)
            watcher.check_total()
        view = View(self._footer.metadata, want.group, list(chunks))
        return Decoder(self._file, view, partial(_slice_of, sorted(held), held), 0)

    def _streamed(
        self, want: Wanted, chunks: list[ColumnChunk], start: Start
    ) -> tuple[Iterator[pa.Table], list[PageWatcher]]:
        self._hold_small_ranges(chunks)
        entries = self._entries(want.rows.start, chunks, start)
        total = sum(chunk.stop - chunk.start for chunk in chunks)
        streams = {
            chunk: Ranges(self._file, entry.ranges, (chunk.stop - chunk.start) / total)
            for chunk, entry in entries.items()
        }
        for stream in streams.values():
            stream.start(1)
        self._file.hold([])
        size = sum(decoded_size(chunk, stream.peek) for chunk, stream in streams.items())
        step = self._step(want, size, len(chunks))
        watchers = {chunk: PageWatcher(self._file, chunk, *entry) for chunk, entry in entries.items()}
        views = [entry.view(self._footer, chunk) for chunk, entry in entries.items() if entry.row]
        if rest := [chunk for chunk, entry in entries.items() if not entry.row]:
            views.append(View(self._footer.metadata, want.group, rest))
        sources = []
        for view in views:
            reads = _Chunks([(entries[chunk].ranges, streams[chunk], watchers[chunk]) for chunk in view.chunks])
            sources.append(Decoder(self._file, view, reads.read, FIRST_READ).tables(want.rows, step))
        return map(_side_by_side, zip(*sources)), list(watchers.values())

    def _hold_small_ranges(self, chunks: list[ColumnChunk]) -> None:
        """In a wide group, fetch the small chunks and the page indexes together: each would take a request."""
        if not self._file.backend.remote or len(chunks) <= _FEW_COLUMNS:
            return
        spans = [(chunk.start, chunk.stop) for chunk in chunks if chunk.stop - chunk.start <= FIRST_READ]
        for chunk in chunks:
            with suppress(Damage):  # `enter` reports it
                spans += [self._footer.index_span(chunk)] if chunk.has_index else []
        self._file.hold(spans)

    def _entries(self, row: int, chunks: list[ColumnChunk], start: Start) -> dict[ColumnChunk, Entry]:
        leaves = Counter(chunk.column for chunk in chunks)
        jobs = {}
        for chunk in chunks:
            seeks = leaves[chunk.column] == 1 and (chunk.stop - chunk.start) * row > _WORTH_SEEKING * chunk.rows
            known = start.pages.get(str(chunk.leaf))
            jobs[chunk] = partial(enter, self._file, self._footer, chunk, row if seeks else 0, known, start.counted)
        if not self._file.backend.remote:
            return {chunk: job() for chunk, job in jobs.items()}
        tasks = {chunk: Task(job, decodes=not chunk.flat) for chunk, job in jobs.items()}
        return {chunk: task.result() for chunk, task in tasks.items()}


class _Chunks:
    """Serves Arrow's reads of several column chunks, each from a read-ahead of its own."""

    def __init__(self, chunks: list[tuple[list[Span], Ranges, PageWatcher]]) -> None:
        self._by_next_offset = {}
        for spans, ranges, watcher in chunks:
            end = spans[0][0] + sum(stop - start for start, stop in spans)
            self._by_next_offset[spans[0][0]] = (ranges, end, watcher)

    def read(self, start: int, stop: int) -> bytes:
        if start not in self._by_next_offset:
            return b""
        ranges, end, watcher = chunk = self._by_next_offset.pop(start)
        data = watcher.see(ranges.read(stop - start))
        if start + len(data) < end:
            self._by_next_offset[start + len(data)] = chunk
        return data.ljust(stop - start, b"\0")  # Arrow reads a little past the chunks of old writers


def _raising(damage: Damage) -> Iterator[pa.Table]:
    """Tables that raise `damage` in place of the first one, so that the groups before it are read first."""
    yield from ()
    raise damage


def _head_of(data: bytes, size: int) -> bytes:
    return data[:size]


def _slice_of(offsets: Sequence[int], held: Mapping[int, bytes], start: int, stop: int) -> bytes:
    if not (after := bisect_right(offsets, start)):
        return b""
    origin = offsets[after - 1]
    return held[origin][start - origin : stop - origin].ljust(stop - start, b"\0")


def _side_by_side(tables: Sequence[pa.Table]) -> pa.Table:
    schema = pa.schema([field for table in tables for field in table.schema])
    return pa.Table.from_arrays([column for table in tables for column in table.columns], schema=schema)


def _without_columns(rows: range, step: int) -> Iterator[pa.Table]:
    """Tables that only count rows. Their one column is not among the wanted ones, and is dropped."""
    return (pa.table({"": pa.nulls(min(step, rows.stop - start))}) for start in rows[::step])
