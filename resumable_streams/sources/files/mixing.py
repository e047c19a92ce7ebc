"""For `explain()`: how well a shuffle mixes a source of files, and what would help."""

from ...core.shuffling import Shuffling
from .corpus import Corpus
from .slicing import SLICES_A_WINDOW

_MANY_SLICES = 100


def mixing_of(corpus: Corpus, shuffling: Shuffling | None, streams: int, lanes: int) -> str:
    size, shape = corpus.facts.get("slice_bytes"), corpus.shape
    if size and shape and shuffling:
        return _by_slices(corpus, size, shuffling.window * shape.row, streams, lanes)
    count = len(corpus.whole_files)
    if corpus.config.is_held_out:
        return f"shuffled by its {count:,} files"
    verdict = "all of them" if count <= streams * lanes else f"{streams * lanes:,} of the {count:,}"
    found = f"the job reads {verdict} from head to tail at a time, so their order shows"
    return f"mixes POORLY: {found}. {_remedy(corpus, shuffling)}"


def _by_slices(corpus: Corpus, size: int, window_bytes: float, streams: int, lanes: int) -> str:
    count = lanes * max(1, round(corpus.size / (size * lanes)))
    in_window = min(count // lanes, max(streams, round(window_bytes / size)))
    found = (
        f"{count:,} slices of {corpus.size / count / 1e3:,.1f} kB, and a lane's window has rows of about {in_window:,}"
    )
    has_large_windows = window_bytes * lanes >= corpus.size or window_bytes >= (SLICES_A_WINDOW - 1) * size
    if has_large_windows or (in_window * lanes >= SLICES_A_WINDOW - 1 and count >= _MANY_SLICES):
        return f"mixes well: {found}"
    if count <= streams * lanes:
        return f"mixes POORLY: {found}. The job has all of them open from head to tail. Smaller row groups would help"
    return f"mixes FAIRLY: {found}. A larger buffer_size or max_buffer_input_shards, or smaller row groups, would help"


def _remedy(corpus: Corpus, shuffling: Shuffling | None) -> str:
    whole = [corpus.shard(each) for each in corpus.whole_files.values() if not corpus.splits(each)]
    if whole:
        return (
            f"{len(whole):,} cannot be entered in the middle, such as {whole[0].name}. Parquet, or JSONL without "
            "compression, would be read in slices. Else raise max_buffer_input_shards and buffer_size"
        )
    if shuffling is None:
        return "This run keeps the order that it began with. A change of its pipeline would have it read slices"
    if shuffling.slice_bytes == 0:
        return "Without slice_bytes=0 they would be read in slices"
    return "On a server that honours Range they would be read in slices"
