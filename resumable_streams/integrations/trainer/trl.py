"""Wrapped streams in TRL's trainers, which take only the classes of `datasets`. Nothing here imports TRL."""

import copy
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import datasets
import numpy as np

from ...core.block import Row
from ...core.node import Node
from ...loader.model_inputs import ModelInputs
from ...stages.marks import ATTENTION_MASK, IGNORED_LABEL, LABELS, MARKS, as_array, labels_of, mark_in
from ...stages.pack.base import is_packed, packings_in
from ...stages.pack.rows import POSITION_IDS, SEGMENT_IDS
from ...stages.tokenize.base import TOKENS
from ...stream import ResumableStream
from .collation import StreamCollation
from .probe import probe_row
from .trl_sources import checked_rows, each_prepared, formats_in

_TRAIN_DATASET = 3  # its place among SFTTrainer's arguments
_COMPLETION_MASK, _ASSISTANT_MASKS, _LENGTHS = "completion_mask", "assistant_masks", "seq_lengths"


class _StandIn(datasets.IterableDataset):  # type: ignore[misc]
    """Passes TRL's check of the type, and gives it a first row to look at."""

    column_names = None

    def __init__(self, stream: ResumableStream) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[Row]:
        return iter(_whole(self.stream))


class TrlStreams(StreamCollation):
    """The overrides that do nothing unless the trainer is one of TRL's."""

    _has_wrapped_stream = False
    _as_in_format_2: Callable[[], ResumableStream] | None = None
    """For a mix of several formats: prepares it by its first row, as a run that began before format 3 did."""
    _packs_itself = False
    """Whether the user's own `pack` has made some rows."""
    completion_only_loss: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if self._is_trl:
            args = tuple(_stand_in(each) if place == _TRAIN_DATASET else each for place, each in enumerate(args))
            kwargs = {name: _stand_in(each) if name == "train_dataset" else each for name, each in kwargs.items()}
        super().__init__(*args, **kwargs)
        if isinstance(self.train_dataset, _StandIn):  # TRL was told not to prepare it
            self.train_dataset: Any = self.train_dataset.stream
            self._has_wrapped_stream = self._packs_itself = True

    @property
    def _is_trl(self) -> bool:
        return any(base.__module__.startswith("trl.") and base.__name__ == "SFTTrainer" for base in type(self).__mro__)

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        stream = dataset.stream if isinstance(dataset, _StandIn) else dataset
        if not (self._is_trl and isinstance(stream, ResumableStream)):
            return super()._prepare_dataset(dataset, *arguments, **options)
        self._has_wrapped_stream = True
        self._packs_itself |= bool(packings_in(stream.run.plan.root))
        if is_packed(stream.run.plan.root):
            return stream  # TRL would cut its rows to `max_length`, which is 1,024 unless it is set
        return self._prepare_stream(stream, isinstance(dataset, _StandIn), *arguments, **options)

    def _prepare_stream(
        self,
        stream: ResumableStream,
        trains: bool,
        processing_class: Any,
        args: Any,
        packing: bool,
        *rest: Any,
        **options: Any,
    ) -> ResumableStream:
        """TRL adds its maps and filters as to any dataset. Its packing needs Arrow tables, so `pack` does that part."""
        if packing and args.max_length is None:
            raise ValueError("packing=True needs max_length.")
        config, by_trl = copy.copy(args), super()._prepare_dataset
        config.max_length = None if packing else args.max_length

        def prepared(source: ResumableStream) -> ResumableStream:
            # TRL decides this by the first row of the training data. A row without a prompt is not affected.
            before, self.completion_only_loss = self.completion_only_loss, args.completion_only_loss is not False
            try:
                marked = _ready_for_trl(source, args)
                return by_trl(marked, processing_class, config, False, *rest, **options)  # type: ignore[no-any-return]
            finally:
                self.completion_only_loss = before

        def finished(source: ResumableStream) -> ResumableStream:
            source = self._packed(source, args) if packing else source
            return ResumableStream(source.run, stream.place, source.row_type)

        whole = _whole(stream)
        formats = formats_in(whole.stages)
        if len(set(formats.values())) < 2:
            return finished(prepared(whole))
        has_packed_source = "packed" in formats.values()
        if trains:
            self._as_in_format_2 = (lambda: stream) if has_packed_source else lambda: finished(prepared(whole))

        def prepare_source(node: Node) -> Node:
            if is_packed(node):
                return node
            source = prepared(whole.with_root(node))
            return (self._packed(source, args) if packing and has_packed_source else source).stages

        mixed = whole.with_root(each_prepared(whole.stages, prepare_source, formats))
        return ResumableStream(mixed.run, stream.place, mixed.row_type) if has_packed_source else finished(mixed)

    def _packed(self, stream: ResumableStream, args: Any) -> ResumableStream:
        is_wrapped = args.packing_strategy == "wrapped"
        overflow: Literal["truncate", "split"] = "truncate" if args.packing_strategy == "bfd" else "split"
        kept = {TOKENS, ATTENTION_MASK, *_marks_that_hold(args)}  # TRL's own packing drops all others too
        return stream.converted(partial(_with_only, kept)).pack(
            args.max_length,
            columns={LABELS: IGNORED_LABEL},
            strategy="concatenate" if is_wrapped else "best_fit",
            overflow=overflow,
            position_ids=not is_wrapped,
            pad_token_id=self._tokenizer.pad_token_id or 0,
        )

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        collator = super()._get_collator_with_removed_columns(data_collator, description)
        if not self._has_wrapped_stream or isinstance(data_collator, ModelInputs):
            return collator
        if type(data_collator).__module__.startswith("trl."):
            return _WithLengths(collator)
        if hasattr(collator, "signature_columns"):  # TRL keeps only the columns that its own collator reads
            collator.signature_columns = [*collator.signature_columns, POSITION_IDS]
        return collator

    def _collator_for(self, stream: ResumableStream, collator: Any) -> Any:
        inputs = super()._collator_for(stream, collator)
        if self._is_trl:
            inputs = replace(inputs, keeps_apart=True, ignored_marks=MARKS - _marks_that_hold(self.args))
        return inputs

    def _rows_to_keep_apart(self, stream: ResumableStream) -> Row | None:
        if not self._is_trl:
            return super()._rows_to_keep_apart(stream)
        for packing in packings_in(stream.run.plan.root):
            if packing.position_ids or packing.segment_ids:
                return probe_row(packing)
        packs = self.args.packing and self.args.packing_strategy != "wrapped" and not self._has_wrapped_stream
        return probe_row(None) if packs or self.padding_free else None

    def _way_to_join(self, stream: ResumableStream) -> str:
        if not self._is_trl:
            return super()._way_to_join(stream)
        own = "leave position_ids=True and segment_ids=True out of pack, or let TRL pack: " * self._packs_itself
        return f'To pack without that promise, {own}set packing_strategy="wrapped", and no padding_free.'


class _WithLengths:
    """TRL's collator keeps a packed row's documents apart by "seq_lengths", and ignores the columns of `pack`."""

    def __init__(self, collator: Callable[[list[Row]], object]) -> None:
        self.data_collator = collator

    def __call__(self, rows: list[Row]) -> object:
        if any(_LENGTHS not in row and not row.keys().isdisjoint((SEGMENT_IDS, POSITION_IDS)) for row in rows):
            rows = [{**row, _LENGTHS: _lengths_in(row)} for row in rows]
        return self.data_collator(rows)


def _lengths_in(row: Row) -> list[int]:
    ends: Any = []
    if SEGMENT_IDS in row:
        ends = np.flatnonzero(np.diff(row[SEGMENT_IDS])) + 1
    elif POSITION_IDS in row:
        ends = np.flatnonzero(np.diff(row[POSITION_IDS]) != 1) + 1
    return list(row.get(_LENGTHS) or np.diff([0, *ends, len(row[TOKENS])]).tolist())


def _marks_that_hold(args: Any) -> frozenset[str]:
    return MARKS - {_COMPLETION_MASK} if args.completion_only_loss is False else MARKS


def _ready_for_trl(stream: ResumableStream, args: Any) -> ResumableStream:
    names = stream.column_names or list(next(iter(stream), ()))
    if TOKENS not in names:
        return stream.converted(partial(checked_rows, args.dataset_text_field, args.assistant_only_loss))
    # TRL uses only the marks that the first row has. So all rows of tokens get theirs in the one column.
    column = LABELS if LABELS in names else _ASSISTANT_MASKS
    return stream.converted(partial(_with_one_mark, _marks_that_hold(args), column))


def _with_one_mark(marks: Collection[str], column: str, rows: list[Row]) -> list[Row]:
    marked = []
    for row in rows:
        tokens = as_array(row.get(TOKENS))
        if tokens.ndim == 1:
            labels = labels_of({name: row.get(name) for name in marks}, tokens, strict=True)
            if (is_real := mark_in(row, ATTENTION_MASK, len(tokens), strict=True)) is not None:
                labels = np.where(is_real != 0, labels, IGNORED_LABEL)
            row = {name: value for name, value in row.items() if name not in MARKS}
            row[column] = (labels if column == LABELS else labels != IGNORED_LABEL).tolist()
        marked.append(row)
    return marked


def _with_only(names: Collection[str], rows: list[Row]) -> list[Row]:
    return [{name: value for name, value in row.items() if name in names} for row in rows]


def _stand_in(dataset: object) -> object:
    return _StandIn(dataset) if isinstance(dataset, ResumableStream) else dataset


def _whole(stream: ResumableStream) -> ResumableStream:
    """The stream as one process reads it, so that every rank sees the same first row."""
    return ResumableStream(stream.run.with_seed(stream.run.plan.seed, None), (0, 1), stream.row_type)
