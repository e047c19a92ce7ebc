"""A stream as an evaluation wants it."""

from dataclasses import replace

from ..core.plan import Plan
from ..run.run import Run
from ..run.shared import Epoch
from ..state.defaults import following
from ..stream import ResumableStream


def for_evaluation(stream: ResumableStream, place: tuple[int, int] | None, training: Plan | None) -> ResumableStream:
    """A copy with the same rows on every layout and in every pass. Reading it leaves `stream` where it is.

    It has one lane unless `lanes=` was given, since each lane packs its own rows. It has no origin column.
    """
    plan = replace(stream.run.plan, origin_column=None)
    plan = following(plan, training) if training else plan
    return ResumableStream(Run(plan, stream.run.lanes or 1, Epoch(0, None)), place, stream.row_type)
