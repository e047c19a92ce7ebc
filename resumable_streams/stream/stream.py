"""The stages that can be added to a stream. Those that `datasets` has too take the same arguments."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Literal, NoReturn

import datasets
import numpy as np

from ..core.arguments import whole_number
from ..core.block import Row
from ..core.node import Node
from ..errors import ResumableError
from ..formats.columns import Columns
from ..hf import column_changes
from ..hf.formatting import formatted, tensor_format
from ..hf.known_columns import features_summary
from ..hf.table_maps import TensorBatch
from ..reports.fetch.checkpoints import DocumentsArguments, WeightsByStep
from ..reports.fetch.documents import Document, documents_of
from ..reports.fetch.origins import fetch
from ..reports.seen import rows_by_use
from ..reports.summary import summary_of
from ..run.run import Run
from ..run.shared import Epoch
from ..stages import select
from ..stages.bad_rows import Transform
from ..stages.convert import Convert, ConvertConfig
from ..stages.exclude import with_exclude_on_top, without_exclude
from ..stages.filter import Filter, FilterConfig
from ..stages.map import Batch, Map, MapConfig, batch_of, block_size_for
from ..stages.marks import LABELS, MARKS
from ..stages.mix.node import refuse_schedules
from ..stages.pack.base import gives_source_ids
from ..stages.pack.packing import FROM_TOKENIZER, EndToken, Overflow, Packing
from ..stages.pack.rows import SOURCE_IDS
from ..stages.repeat import repeat
from ..stages.shuffle import DEFAULT_STREAMS, seed_of, shuffle
from ..stages.take_in_order import take
from ..stages.tokenize.base import TOKENS, Tokenize
from ..stages.tokenize.chat import tokenize_chat
from ..stages.tokenize.conversations import MESSAGES, TOOLS, ChatColumn, TrainOn, columns_in
from ..stages.tokenize.text import tokenize
from .base import StatefulStream
from .excluding import excluding
from .mix_sources import names_of_sources
from .packing import IDS, features_of, names_for_source_ids, pack, special_tokens_below
from .row_type import RowType


class ResumableStream(StatefulStream):
    """Made by `resumable` and `mix`. A stream that loads a state does what the saved one would have done next."""

    def __init__(self, run: Run, place: tuple[int, int] | None, row_type: RowType = RowType()) -> None:  # noqa: B008
        super().__init__(run, place)
        self.row_type = row_type

    @property
    def features(self) -> Any:
        """As in `datasets`: None if they are not known, as after a `map` without `features=`."""
        return self.row_type.features and self.row_type.features.copy()

    @property
    def column_names(self) -> list[str] | None:
        return None if self.row_type.features is None else list(self.row_type.features)

    @property
    def source_names(self) -> list[str]:
        """Those of its mix, sorted. Empty without one.

        >>> rs.mix({"web": ["w"], "code": ["c"]}, {"web": 3, "code": 1}).source_names
        ['code', 'web']
        """
        return names_of_sources(self.run.plan.root)

    def map(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: str | Sequence[str] | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        drop_last_batch: bool = False,
        remove_columns: str | Sequence[str] | None = None,
        features: Any = None,
        fn_kwargs: Mapping[str, Any] | None = None,
    ) -> "ResumableStream":
        """Add to each row the columns that `function` gives. The arguments are those of `datasets`.

        >>> list(rs.resumable([{"n": 3}]).map(lambda row: {"square": row["n"] ** 2}))
        [{'n': 3, 'square': 9}]
        """
        size = block_size_for(batched, batch_size, function)
        stage = Map(
            config=MapConfig.of(function or dict, size, batched, with_indices, drop_last_batch),
            parents=(self.stages,),
            to_batch=self._to_batch,
            function=function or dict,
            input_columns=_names(input_columns),
            fn_kwargs=fn_kwargs or {},
            remove_columns=_names(remove_columns) or (),
        )
        return self._then(stage.over_all_lanes(), self.row_type.with_features(features))

    def filter(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: str | Sequence[str] | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        fn_kwargs: Mapping[str, Any] | None = None,
    ) -> "ResumableStream":
        """Keep the rows for which `function` is true. The arguments are those of `datasets`.

        >>> list(rs.resumable([{"n": 1}, {"n": 2}]).filter(lambda row: row["n"] > 1))
        [{'n': 2}]
        """
        size = block_size_for(batched, batch_size, function)
        stage = Filter(
            config=FilterConfig.of(function or bool, size, batched, with_indices),
            parents=(self.stages,),
            to_batch=self._to_batch,
            function=function or bool,
            input_columns=_names(input_columns),
            fn_kwargs=fn_kwargs or {},
        )
        return self._then(stage.over_all_lanes())

    def shuffle(
        self,
        seed: int | None = None,
        generator: np.random.Generator | None = None,
        buffer_size: int = 1000,
        max_buffer_input_shards: int = DEFAULT_STREAMS,
        *,
        slice_bytes: int | None = None,
    ) -> "ResumableStream":
        """Read slices from all over the files, and permute windows of their rows. Map-style data is shuffled in full.

        >>> rows = [row["n"] for row in rs.resumable([{"n": n} for n in range(100)]).shuffle(seed=0)]
        >>> rows != sorted(rows) == list(range(100))
        True

        Args:
            buffer_size: The rows in a lane's window.
            max_buffer_input_shards: How many slices a lane has open at a time.
            slice_bytes: The size of a slice, as stored. By default a window holds about 20. With 0, whole files.
        """
        chosen = seed_of(generator or np.random.default_rng(seed))
        return self._then(shuffle(self._unformatted, chosen, buffer_size, max_buffer_input_shards, slice_bytes))

    def split(self, rows: int, *, seed: int = 0) -> tuple["ResumableStream", "ResumableStream"]:
        """`(train, held_out)`: about `rows` rows from all over the source are held out, alike on any lanes.

        >>> train, held_out = rs.resumable([{"n": n} for n in range(100)]).split(10)
        >>> len(list(train)), len(list(held_out))
        (90, 10)
        """
        train, held_out = self._unformatted.split(whole_number("rows", rows, least=1), whole_number("seed", seed))
        return self._then(train), self._then(held_out)

    def take(self, n: int) -> "ResumableStream":
        """The first `n` rows. Before a shuffle they are the same rows on any lanes. For a hold-out, see `split`.

        >>> list(rs.resumable([{"n": 1}, {"n": 2}, {"n": 3}]).take(2))
        [{'n': 1}, {'n': 2}]
        """
        return self._then(take(self._unformatted, n))

    def skip(self, n: int) -> "ResumableStream":
        """All rows but those of `take(n)`. It must come before a shuffle.

        >>> list(rs.resumable([{"n": 1}, {"n": 2}, {"n": 3}]).skip(2))
        [{'n': 3}]
        """
        return self._then(select.skip(self._unformatted, n))

    def repeat(self, num_times: float | None) -> "ResumableStream":
        """Pass over the rows `num_times` times, or without an end for None. With 2.5, the last has half of them.

        >>> [row["n"] for row in rs.resumable([{"n": 1}, {"n": 2}]).repeat(2)]
        [1, 2, 1, 2]
        """
        if not (num_times is None or (isinstance(num_times, Real) and float(num_times) >= 0)):
            raise ValueError(f"num_times must be None or a number of at least 0, and is {num_times!r:.60}.")
        refuse_schedules(self._unformatted, "repeat")
        return self._then(repeat(self._unformatted, num_times))

    def batch(self, batch_size: int, drop_last_batch: bool = False) -> "ResumableStream":
        """Rows of lists. Each lane makes its own batches.

        >>> list(rs.resumable([{"n": 1}, {"n": 2}, {"n": 3}]).batch(2))
        [{'n': [1, 2]}, {'n': [3]}]
        """
        batch_size = whole_number("batch_size", batch_size, least=1)
        config = MapConfig.of(batch, batch_size, batched=True, with_indices=False, drop_last_batch=drop_last_batch)
        stage = Map(config=config, parents=(self._unformatted,), function=batch)
        return self._then(stage, self.row_type.changed(lambda old: {name: datasets.List(old[name]) for name in old}))

    def select_columns(self, column_names: str | Sequence[str]) -> "ResumableStream":
        """Keep only these columns. Readers neither fetch nor check the others, unless a map or filter lies between.

        >>> list(rs.resumable([{"text": "a", "url": "b"}]).select_columns("text"))
        [{'text': 'a'}]
        """
        names = list(_names(column_names) or ())
        self.row_type.require("select_columns", names)
        parent = column_changes.reading_only(self._unformatted, Columns(only=frozenset(names)))
        transform = partial(column_changes.select, names, frozenset(self.column_names or ()))
        row_type = self.row_type.changed(lambda old: {name: old[name] for name in names})
        return self._then(self._convert(parent, transform, f"select {names}"), row_type)

    def remove_columns(self, column_names: str | Sequence[str]) -> "ResumableStream":
        """Leave these columns out.

        >>> list(rs.resumable([{"text": "a", "url": "b"}]).remove_columns("url"))
        [{'text': 'a'}]
        """
        names = list(_names(column_names) or ())
        self.row_type.require("remove_columns", names)
        parent = column_changes.reading_only(self._unformatted, Columns(excluded=frozenset(names)))
        return self._renamed(parent, column_changes.Renaming({}, names))

    def rename_column(self, original_column_name: str, new_column_name: str) -> "ResumableStream":
        """Give one column another name.

        >>> list(rs.resumable([{"content": "a"}]).rename_column("content", "text"))
        [{'text': 'a'}]
        """
        return self.rename_columns({original_column_name: new_column_name})

    def rename_columns(self, column_mapping: Mapping[str, str]) -> "ResumableStream":
        """Give several columns other names.

        >>> list(rs.resumable([{"q": "a"}]).rename_columns({"q": "prompt"}))
        [{'prompt': 'a'}]
        """
        self.row_type.require("rename_columns", column_mapping)
        taken = [*(self.column_names or ()), *column_mapping.values()]
        if clashes := [name for name in column_mapping.values() if taken.count(name) > 1]:
            raise ValueError(f"rename_columns would give two columns the name {clashes[0]!r}. Remove one first.")
        return self._renamed(self._unformatted, column_changes.Renaming(dict(column_mapping), list(column_mapping)))

    def _renamed(self, parent: Node, renaming: column_changes.Renaming) -> "ResumableStream":
        row_type = self.row_type.changed(
            lambda old: {new: old[name] for name in old if (new := renaming.new_name(name))}
        )
        return self._then(self._convert(parent, renaming, renaming.description), row_type)

    def _convert(self, parent: Node, transform: Transform, columns: str) -> Node:
        skip_bad = self.row_type.skips_bad
        return Convert(config=ConvertConfig(columns), parents=(parent,), transform=transform, skip_bad=skip_bad)

    def with_format(self, type: str | None = None) -> "ResumableStream":
        """Give tensors or arrays, such as with "torch" or "numpy". Later maps and filters get them too.

        >>> list(rs.resumable([{"ids": [1, 2]}]).with_format("torch"))
        [{'ids': tensor([1, 2])}]
        """
        chosen = tensor_format(type)
        if chosen is None and self.row_type.was_formatted:
            raise ValueError("The dataset had a format when it was wrapped. Call with_format(None) before wrapping.")
        return self._then(self._unformatted, replace(self.row_type, format_type=chosen))

    def tokenize(
        self, tokenizer: Any, column: str = "text", *, add_special_tokens: bool | None = None, engine: bool = True
    ) -> "ResumableStream":
        """Replace `column` by "input_ids", the ids of `tokenizer(text)` as an int64 array, never padded or truncated.

        >>> list(rs.resumable([{"text": "hi"}]).tokenize(lambda texts: [list(text.encode()) for text in texts]))
        [{'input_ids': array([104, 105])}]

        Args:
            tokenizer: One of transformers or `tokenizers`, or a function from a list of strings to lists of ids.
            add_special_tokens: By default the tokenizer adds its own, such as BOS, unless the text has them already.
            engine: Whether a faster library may make the ids, for kinds of tokenizer that it is known to match.
        """
        stage = tokenize(self._unformatted, tokenizer, column, add_special_tokens, engine)
        self.row_type.require("tokenize", [column])
        return self._tokenized(stage, [column], [TOKENS])

    def tokenize_chat(
        self, tokenizer: Any, column: ChatColumn = MESSAGES, *, train_on: TrainOn = "assistant", engine: bool = True
    ) -> "ResumableStream":
        """Replace a conversation by "input_ids", those of `apply_chat_template`, and by "labels".

        >>> from transformers import AutoTokenizer
        >>> tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> messages = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "Four."}]
        >>> (row,) = rs.resumable([{"messages": messages}]).tokenize_chat(tokenizer)
        >>> tokenizer.decode(row["labels"][row["labels"] != -100], skip_special_tokens=True)
        'Four.'

        Args:
            tokenizer: One of transformers, with a chat template.
            column: A list of messages, or the names of a prompt and a completion. Rows without "messages" may have
                "prompt" and "completion".
            train_on: "assistant" puts the loss on the words and the end-of-turn token of each assistant turn, "last"
                on those of the last one, and "all" on every token.
            engine: As in `tokenize`.
        """
        stage = tokenize_chat(self._unformatted, tokenizer, column, train_on, engine)
        columns = columns_in(self.row_type.features or {}, stage.column)
        self.row_type.require("tokenize_chat", columns)
        stage = replace(stage, struct_columns=self.row_type.without_json([*columns, TOOLS]))
        return self._tokenized(stage, columns, [TOKENS, LABELS])

    def _tokenized(self, stage: Tokenize, replaced: Sequence[str], made: Sequence[str]) -> "ResumableStream":
        row_type = self.row_type.changed(
            lambda old: {name: old[name] for name in old if name not in replaced} | dict.fromkeys(made, IDS)
        )
        return self._then(replace(stage, skip_bad=self.row_type.skips_bad), row_type)

    def pack(
        self,
        length: int,
        column: str = "input_ids",
        *,
        eos_token_id: EndToken = FROM_TOKENIZER,
        labels: bool | None = None,
        position_ids: bool = False,
        segment_ids: bool = False,
        source_ids: bool = False,
        strategy: Literal["concatenate", "best_fit"] = "concatenate",
        columns: Mapping[str, float] | None = None,
        overflow: Overflow = "split",
        pad_token_id: int | None = None,
        window: int | None = None,
    ) -> "ResumableStream":
        """Rows of exactly `length` tokens, with "input_ids" and "labels" as int64 arrays.

        A token gets no loss if its row's "labels", "completion_mask", "assistant_masks" or "loss_mask" says so.

        >>> documents = rs.resumable([{"input_ids": [1, 2]}, {"input_ids": [3, 4, 5, 6]}])
        >>> [row["input_ids"].tolist() for row in documents.pack(4, eos_token_id=0)]
        [[1, 2, 0, 3], [4, 5, 6, 0]]

        Args:
            eos_token_id: The token after each document that does not end with it already. By default that of the
                tokenizer of `tokenize`, and none for ids that were made elsewhere. None means none.
            labels: False leaves "labels" out. They are -100 on masked tokens, on padding and where a document starts.
            position_ids: Keep the documents of a row apart, by "position_ids" that restart at each.
            segment_ids: Add "segment_ids", which number a row's documents from 1, and are 0 on padding.
            source_ids: Add "source_ids": each token's source in the mix, as an index into `source_names`, or -1.
            strategy: "concatenate" cuts a document wherever a row is full. "best_fit" cuts none that fits a row.
            columns: Other columns that run along the tokens, each with its padding value.
            overflow: What happens to a document that is longer than a row.
            pad_token_id: By default the tokenizer's padding token, or else the end token, or else 0.
            window: For "best_fit", about how many rows are packed together.
        """
        is_left_out = {
            "eos_token_id": isinstance(eos_token_id, str),
            "pad_token_id": pad_token_id is None,
            "labels": labels is None,
        }
        packing = Packing(
            length=length,
            column=column,
            tokens_below=special_tokens_below(self._unformatted),
            eos_token_id=eos_token_id,
            pad_token_id=pad_token_id,
            overflow=overflow,
            columns=columns or {},
            labels=True if labels is None else labels,
            position_ids=position_ids,
            segment_ids=segment_ids,
            source_names=names_for_source_ids(self._unformatted, source_ids),
            left_out=frozenset(name for name in is_left_out if is_left_out[name]),
        )
        stage = pack(self._unformatted, packing, strategy, window, self.row_type.skips_bad)
        self.row_type.require("pack", [column, *(name for name in stage.packing.columns if name not in MARKS)])
        return self._then(stage, self.row_type.with_features(features_of(stage.packing)))

    def exclude(self, origins: object) -> "ResumableStream":
        """Leave these source rows out. The others keep their order, and the list may change at any resume.

        >>> list(rs.resumable([{"n": 1}, {"n": 2}]).exclude([{"file": "", "offset": 0}]))
        [{'n': 2}]

        Args:
            origins: What `origin_column` holds or `documents` gives, or any lists of that.
        """
        stream = self._then(excluding(self._unformatted, origins))
        stream.run.plan = replace(stream.run.plan, features=self.run.plan.features)
        return stream

    def fetch(self, origins: object, *, source: str | None = None) -> Any:
        """The whole source rows behind `origins`, in their shape: a row for an origin, and a list for a list.

        >>> from datasets import load_dataset
        >>> dataset = load_dataset("json", data_files="data.jsonl", split="train", streaming=True)
        >>> stream = rs.resumable(dataset, origin_column="origin").map(lambda row: {"text": row["text"].upper()})
        >>> first, *_ = stream
        >>> first["text"], stream.fetch(first["origin"])
        ('A', {'text': 'a'})

        Args:
            origins: What `origin_column` holds for a row or a batch, or any lists of that.
            source: The name of a source of the mix, where several could have an origin.
        """
        started = self.run.reading.snapshot() if self.run.reading else self.run.loaded
        return fetch((started.plan if started else self.run.plan).root, origins, source)

    def documents(
        self,
        checkpoint: object,
        *,
        step: int | range,
        global_batch: int | Mapping[int, int] | None = None,
        saved_step: int | None = None,
        drop_last: bool | None = None,
        seed: int | None = None,
        allow: Collection[str] = (),
        weights: WeightsByStep | None = None,
    ) -> list[Document]:
        """The source rows that all ranks had in an optimizer step after `checkpoint`. See docs/spikes.md.

        >>> from datasets import load_dataset
        >>> dataset = load_dataset("json", data_files="data.jsonl", split="train", streaming=True)
        >>> [each.row for each in rs.resumable(dataset, lanes=1).documents(None, step=2, global_batch=1)]
        [{'text': 'b'}]

        Args:
            checkpoint: A folder of Trainer, Accelerate or `loader.save`; a state; or None for the start of the epoch.
            step: Counted from 1, as in Trainer's log. Step 101 is the first after `checkpoint-100`. Or a range.
            global_batch: The rows of a step, if the checkpoint lacks them. For a ramp, a dict by the job's rows.
            saved_step: The last step before the checkpoint, if it lacks that.
            drop_last: Whether the run left out an epoch's short last batch. An error asks for it where it matters.
            seed: Without a checkpoint, the seed of a run of Trainer.
            allow: What the run passed, if it resumed from this checkpoint with a change.
            weights: What `set_weights` was given since the checkpoint, by the last step before each call.
        """
        return documents_of(
            self.run, checkpoint, step, DocumentsArguments(global_batch, saved_step, drop_last, seed, allow, weights)
        )

    def seen(self, checkpoint: object, *, source: str | None = None) -> Iterator[Row]:
        """The whole source rows that the run had come past at `checkpoint`, in any pass or epoch. See docs/audits.md.

        >>> stream = rs.resumable([{"n": 1}, {"n": 2}, {"n": 3}])
        >>> next(iter(stream))
        {'n': 1}
        >>> list(stream.seen(stream.state_dict()))
        [{'n': 1}]

        Args:
            checkpoint: A folder of Trainer, Accelerate or `loader.save`, or the whole job's state.
            source: The name of one source of the mix.
        """
        return rows_by_use(self.run.plan, checkpoint, source, seen=True)

    def unseen(self, checkpoint: object, *, source: str | None = None) -> Iterator[Row]:
        """The source rows that `seen` does not give.

        >>> stream = rs.resumable([{"n": 1}, {"n": 2}, {"n": 3}])
        >>> next(iter(stream))
        {'n': 1}
        >>> list(stream.unseen(stream.state_dict()))
        [{'n': 2}, {'n': 3}]
        """
        return rows_by_use(self.run.plan, checkpoint, source, seen=False)

    def with_root(self, root: Node) -> "ResumableStream":
        """For integrations: a stream with these settings over other stages, whose columns are not known."""
        return self._then(root, RowType(skips_bad=self.row_type.skips_bad))

    def converted(self, transform: Transform) -> "ResumableStream":
        """For integrations: a step that a state does not record, so runs that were saved without it go on."""
        return self.with_root(self._convert(self.stages, transform, ""))

    @property
    def stages(self) -> Node:
        """For integrations: what a further stage goes onto. The step of `exclude` always stays on top."""
        return without_exclude(self.run.plan.root)

    @property
    def _unformatted(self) -> Node:
        """`stages` without the step of `with_format`, which stays on top of the others."""
        return self.stages.parents[0] if self.row_type.format_type else self.stages

    @property
    def _to_batch(self) -> Callable[[list[Row]], Any]:
        return TensorBatch(self.row_type.format_type) if self.row_type.format_type else batch_of

    def _then(self, root: Node, row_type: RowType | None = None) -> "ResumableStream":
        if self.run.loaded:
            raise ResumableError("This stream holds a loaded state, which a new stage would lose. Load it last.")
        row_type = row_type or self.row_type
        root = formatted(root, row_type.format_type) if row_type.format_type else root
        saved = row_type
        if gives_source_ids(root):  # the model never gets that column, so it may come and go at any resume
            saved = row_type.changed(lambda old: {name: old[name] for name in old if name != SOURCE_IDS})
        plan = with_exclude_on_top(replace(self.run.plan, root=root, features=features_summary(saved.features)))
        run = Run(plan, self.run.lanes, Epoch(self.run.epoch.get(), self.run.epoch.of_dataset))
        return ResumableStream(run, self.place, row_type)

    def __getattr__(self, name: str) -> NoReturn:
        problem = f"A wrapped stream has no {name!r}."
        if name == "shard":
            problem += " It divides the data among ranks and workers itself. For a subset, call it before wrapping."
        elif name == "set_weights":
            problem += " Call it on its ResumableLoader."
        elif not name.startswith("_") and hasattr(datasets.IterableDataset, name):
            problem += f" Use it on the dataset before wrapping, as in rs.resumable(dataset.{name}(...))."
        raise AttributeError(problem)

    def __repr__(self) -> str:
        return summary_of(self.run.plan.root, self.column_names, self.run.lanes)


def batch(columns: Batch) -> Batch:
    return {name: [values] for name, values in columns.items()}


def _names(columns: str | Sequence[str] | None) -> Sequence[str] | None:
    return [columns] if isinstance(columns, str) else columns
