"""`rs.resumable`."""

from typing import Any, Literal

from ..core.arguments import optional_number
from ..core.plan import Plan
from ..hf.known_columns import features_summary
from ..hf.sources import Reading
from ..hf.translate import translate
from ..run.run import Run
from ..run.shared import Epoch
from ..storage.cache import Cache
from ..storage.settings import Limits, Retry, Store
from .row_type import RowType
from .stream import ResumableStream


def resumable(
    dataset: Any,
    *,
    lanes: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    on_bad_row: Literal["error", "skip"] = "error",
    origin_column: str | None = None,
    retry: Retry = Retry(),  # noqa: B008
    limits: Limits = Limits(),  # noqa: B008
    cache: Cache | None = None,
) -> ResumableStream:
    """Wrap a dataset so that it resumes exactly and at once.

    >>> from datasets import load_dataset
    >>> dataset = load_dataset("json", data_files="data.jsonl", split="train", streaming=True)
    >>> [row["text"] for row in rs.resumable(dataset)]
    ['a', 'b', 'c']

    Args:
        dataset: A `datasets` stream, map-style data, or an iterable with `state_dict` and `load_state_dict`.
        lanes: How many fixed parts the data is divided into. The order depends on this and not on ranks or workers.
            By default ranks times workers at the first start, and on a resume what the state says.
        rank, world_size: The data-parallel ones. By default `split_dataset_by_node`'s, else torch.distributed's.
        on_bad_row: With "skip", a bad record or the rest of a damaged file is logged, counted and passed.
        origin_column: A column to add, with each row's file and offset.
        cache: Keeps the bytes of remote files on a local disk.
    """
    if on_bad_row not in ("error", "skip"):
        raise ValueError(f'on_bad_row must be "error" or "skip", and is {on_bad_row!r}.')
    lanes = optional_number("lanes", lanes, least=1)
    rank, world_size = optional_number("rank", rank), optional_number("world_size", world_size)
    if (rank is None) != (world_size is None) or not 0 <= (rank or 0) < (1 if world_size is None else world_size):
        raise ValueError(
            f"Give rank and world_size together, with 0 <= rank < world_size; got {rank} and {world_size}."
        )
    if not isinstance(cache, Cache | None):
        raise TypeError(f'cache takes an rs.Cache, as in rs.Cache("folder", max_bytes=200e9), and got {cache!r:.60}.')
    if isinstance(dataset, ResumableStream):
        raise TypeError("This stream is wrapped already.")
    found = translate(dataset, Reading(on_bad_row == "skip", Store(retry=retry, limits=limits, cache=cache)))
    if rank is None:
        rank, world_size = found.rank, found.world_size
    place = None if rank is None or world_size is None else (int(rank), int(world_size))
    epoch = Epoch(0 if found.epoch is None else int(found.epoch), found.epoch)
    plan = Plan(found.root, features_summary(found.features), origin_column)
    features = found.features if found.has_known_rows else None
    row_type = RowType(features, skips_bad=on_bad_row == "skip", was_formatted=found.is_formatted)
    return ResumableStream(Run(plan, lanes, epoch), place, row_type)
