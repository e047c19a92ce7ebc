"""Wrapped streams in TRL's trainers, which take only the classes of `datasets`. Nothing here imports TRL."""

import copy
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal

import datasets
import numpy as np

from ...core.block import Row
from ...core.node import walk
from ...stages.pack.concatenate import Pack
from ...stream import ResumableStream

if TYPE_CHECKING:
    _Trainer: Any
else:
    _Trainer = object

_TRAIN_DATASET = 3  # its place among SFTTrainer's arguments


class _StandIn(datasets.IterableDataset):  # type: ignore[misc]
    """Passes TRL's check of the type, and gives it a first row to look at."""

    column_names = None

    def __init__(self, stream: ResumableStream) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[Row]:
        return iter(_whole(self.stream))


class TrlStreams(_Trainer):  # type: ignore[misc]
    """The overrides that do nothing unless the trainer is one of TRL's."""

    _has_wrapped_stream = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if self._is_trl:
            args = tuple(_stand_in(each) if place == _TRAIN_DATASET else each for place, each in enumerate(args))
            kwargs = {name: _stand_in(each) if name == "train_dataset" else each for name, each in kwargs.items()}
        super().__init__(*args, **kwargs)
        if isinstance(self.train_dataset, _StandIn):  # TRL was told not to prepare it
            self.train_dataset: Any = self.train_dataset.stream
            self._has_wrapped_stream = True

    @property
    def _is_trl(self) -> bool:
        return any(base.__module__.startswith("trl.") and base.__name__ == "SFTTrainer" for base in type(self).__mro__)

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        stream = dataset.stream if isinstance(dataset, _StandIn) else dataset
        if not (self._is_trl and isinstance(stream, ResumableStream)):
            return super()._prepare_dataset(dataset, *arguments, **options)
        self._has_wrapped_stream = True
        if any(isinstance(node, Pack) for node in walk(stream.run.plan.root)):
            return stream  # TRL would cut its rows to `max_length`, which is 1,024 unless it is set
        prepared = self._prepare_stream(_whole(stream), *arguments, **options)
        return ResumableStream(prepared.run, stream.place, prepared.row_type)

    def _prepare_stream(
        self, stream: ResumableStream, processing_class: Any, args: Any, packing: bool, *rest: Any, **options: Any
    ) -> ResumableStream:
        """TRL adds its maps and filters as to any dataset. Its packing needs Arrow tables, so `pack` does that part."""
        prepare: Callable[..., ResumableStream] = super()._prepare_dataset
        if not packing:
            return prepare(stream, processing_class, args, False, *rest, **options)
        if args.max_length is None:
            raise ValueError("packing=True needs max_length.")
        unpacked = copy.copy(args)
        unpacked.max_length = None
        stream = prepare(stream, processing_class, unpacked, False, *rest, **options)
        is_wrapped = args.packing_strategy == "wrapped"
        overflow: Literal["truncate", "split"] = "truncate" if args.packing_strategy == "bfd" else "split"
        return stream.pack(
            args.max_length,
            columns={"labels": -100},
            strategy="concatenate" if is_wrapped else "best_fit",
            overflow=overflow,
            position_ids=not is_wrapped,
            pad_token_id=self._tokenizer.pad_token_id or 0,
        )

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        collator = super()._get_collator_with_removed_columns(data_collator, description)
        is_trls = self._has_wrapped_stream and type(data_collator).__module__.startswith("trl.")
        return _WithLengths(collator) if is_trls else collator


class _WithLengths:
    """TRL's collator keeps a packed row's documents apart by "seq_lengths", and ignores the columns of `pack`."""

    def __init__(self, collator: Callable[[list[Row]], object]) -> None:
        self._collator = collator

    def __call__(self, rows: list[Row]) -> object:
        return self._collator([_with_lengths(row) for row in rows])


def _with_lengths(row: Row) -> Row:
    if "seq_lengths" in row or not {"segment_ids", "position_ids"} & row.keys():
        return row
    if "segment_ids" in row:
        ends = np.flatnonzero(np.diff(row["segment_ids"])) + 1
    else:
        ends = np.flatnonzero(np.diff(row["position_ids"]) != 1) + 1
    return {**row, "seq_lengths": np.diff([0, *ends, len(row["input_ids"])]).tolist()}


def _stand_in(dataset: object) -> object:
    return _StandIn(dataset) if isinstance(dataset, ResumableStream) else dataset


def _whole(stream: ResumableStream) -> ResumableStream:
    """The stream as one process reads it, so that every rank sees the same first row."""
    return ResumableStream(stream.run.with_seed(stream.run.plan.seed, None), (0, 1), stream.row_type)
