"""A data loader for torchtitan 0.4. Needs the `torchtitan` extra."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

try:
    import grain.python as grain
    from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence, TrainingMicrobatch
    from torchtitan.components.data.loader import BaseDataLoader
    from torchtitan.components.tokenizer import BaseTokenizer
except ImportError as error:
    raise ImportError(
        f"ResumableDataLoader needs torchtitan 0.4, which could not be imported ({error}). Install the release of "
        'torch that it asks for, and: pip install "resumable-streams[torchtitan]"'
    ) from error

from .core.block import Row
from .integrations.distributed_checkpoint import Entry, entry_of, load_entry
from .integrations.resuming import Resuming
from .integrations.torchtitan import CONFIG, data_parallel_ranks, next_token_rows, packed_rows, rows_per_microbatch
from .loader.loader import ResumableLoader
from .state.checkpoint import Folder

__all__ = ["ResumableDataLoader"]


class ResumableDataLoader(BaseDataLoader):  # type: ignore[misc]
    """Takes the place of `GrainDataLoader`, and resumes on any data-parallel degree. Build it on every rank.

    Example:
        config.dataloader = ResumableDataLoader.Config(dataset=lambda: load_dataset(..., streaming=True).shuffle(0))
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        dataset: Callable[[], object]
        """Makes a stream of texts or of packed rows: a wrapped one, or anything that `rs.resumable` takes."""
        text_column: str = "text"
        repeat: bool = True
        """Start the stream again when it ends. A mix is left as it is. torchtitan's validator sets this itself."""
        num_workers: int = 0
        allow: Collection[str] = ()
        """As in `ResumableLoader.load_state_dict`."""
        windows: Folder | None = None
        """As in `ResumableLoader.gather_state`."""
        timeout: float = 1800.0
        """Seconds to wait for another rank or a worker."""

        def __post_init__(self) -> None:
            BaseDataLoader.Config.__post_init__(self)
            # To log a config, torchtitan calls `to_dict` on each value that has it. That would read a whole dataset.
            if not callable(self.dataset):
                raise TypeError(
                    f"dataset must be a function that makes the stream, and is a {type(self.dataset).__name__}. "
                    "Write dataset=lambda: load_dataset(...)."
                )

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: BaseTokenizer,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **unused: object,
    ) -> None:
        self.max_num_documents = config.max_num_documents
        self._resuming, self._windows = Resuming(CONFIG, config.allow), config.windows
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=grain.ReadOptions(),
            max_num_documents=config.max_num_documents,
            num_mtp_layers=config.num_mtp_layers,
        )
        self.loader = ResumableLoader(
            packed_rows(config.dataset(), tokenizer, config.text_column, max_context_length, repeat=config.repeat),
            rows_per_microbatch(num_tokens_per_microbatch, max_context_length),
            config.num_workers,
            partial(_collate, TextCollator.Config().build(context=context), context),
            group=data_parallel_ranks(dp_rank, dp_world_size),
            timeout=config.timeout,
            drop_last=dp_world_size > 1,  # each rank's batch must have the same shape
        )
        """The loader underneath, for `progress()` and the like."""

    def __iter__(self) -> Iterator[TrainingMicrobatch]:
        return (batch["microbatch"] for batch in self.loader)

    def state_dict(self) -> Entry:
        return entry_of(self.loader, self._windows)

    def load_state_dict(self, state_dict: Entry) -> None:
        load_entry(self.loader, state_dict, self._resuming, self._windows)

    def close(self) -> None:
        self.loader.close()


def _collate(collator: TextCollator, context: DatasetBuildContext, rows: list[Row]) -> dict[str, TrainingMicrobatch]:
    """In a dict, to which the loader can add a stream's origin column."""
    shifted = next_token_rows(rows, context.max_context_length, context.max_num_documents)
    return {"microbatch": collator([TextSequence(**row._asdict()) for row in shifted])}
