"""Writing the state of all ranks to a folder."""

from collections.abc import Callable, Mapping

from ..errors import ResumableError
from ..state import checkpoint
from ..state.merging import merge_states
from ..state.schema import window_names, without_windows
from ..state.snapshot import Snapshot
from ..state.window_files import WindowFiles
from .peers import NoPeers, Tag


def try_to_save(
    folder: checkpoint.Folder,
    snapshot: Snapshot,
    peers: NoPeers,
    tag: Tag,
    *,
    rank: int,
    world_size: int,
    manifest: Callable[[], dict[str, str]],
    extra: Mapping[str, object],
    write: bool | None,
) -> Exception | None:
    """Save the job's state. If any rank cannot write it, every rank gets back an error to raise.

    That error is returned because the ranks are still in step after it: a caller that catches it, after a full disk
    for example, can go on. An error that is raised from here means that the ranks have lost each other.
    """
    if peers.size < world_size:  # without a process group, each rank writes its own part
        name = checkpoint.rank_file(rank, world_size)
        return _attempt(lambda: checkpoint.write(folder, name, snapshot.state(), {} if rank else manifest(), extra))
    writers = peers.gather(tag, rank == 0 if write is None else write)
    own, windows = snapshot.state(), WindowFiles(folder)
    # After the gather, no rank is still cleaning up after an earlier save. And the exchange waits for these files.
    windows.write(own.get("windows", {}))
    states = peers.exchange({other: without_windows(own) for other, writes in enumerate(writers) if writes})
    error = None
    if states:
        state = merge_states(states.values())
        error = _attempt(lambda: checkpoint.write(folder, checkpoint.STATE_FILE, state, manifest(), extra))
    report = None if error is None else _for_other_ranks(error, rank, folder)
    reports, names = zip(*peers.gather(tag, (report, window_names(own))))
    # Windows without a state are on a node's own disk, which no writer cleans.
    if not any(reports) and windows.folder.names() and not checkpoint.files_in(folder):
        windows.remove_others(set().union(*names))
    return error or next((report for report in reports if report is not None), None)


def _attempt(write: Callable[[], None]) -> Exception | None:
    try:
        write()
    except Exception as error:
        return error
    return None


def _for_other_ranks(error: Exception, rank: int, folder: checkpoint.Folder) -> Exception:
    problem = f"Rank {rank} could not save to {folder}"
    if not isinstance(error, OSError):
        return ResumableError(f"{problem}: {type(error).__name__}: {error}")
    if error.errno is None:
        return OSError(f"{problem}: {error}")
    return OSError(error.errno, f"{problem}: {error.strerror}")  # the number selects the subclass, as on that rank
