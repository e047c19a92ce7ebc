"""The settings of `rs.mix`, and how they differ from saved ones."""

from typing import Literal

from ...core.config import Config, Difference
from .schedule import SavedSchedule, Schedule


class MixConfig(Config, frozen=True, tag="mix"):
    notes = ("names", "schedule", "max_epochs")
    shown = ("by",)

    by: Literal["rows", "tokens"]
    column: str
    names: list[str]
    """Sorted, so that the order in which the user wrote them does not matter."""
    schedule: SavedSchedule
    max_epochs: list[int | float | None]

    @property
    def mixture(self) -> object:
        return self.names, self.schedule, self.max_epochs

    def source_differences(self, name: str, saved: "MixConfig") -> list[Difference]:
        """For a source that has this name in both."""
        before, now = (mix.max_epochs[mix.names.index(name)] for mix in (saved, self))
        if before == now:
            return []
        return [Difference(f"max_epochs of {name!r} was {before} and is {now} now", ("weights", "pipeline"))]

    def schedule_differences(self, saved: "MixConfig", reached: float, *, has_other_sources: bool) -> list[Difference]:
        """`reached` is how far the saved run had come on its schedule."""
        if saved.schedule == self.schedule:
            return []
        old, new = Schedule.of(saved.schedule), Schedule.of(self.schedule)
        if has_other_sources or saved.names != self.names:  # the weights cannot but differ then
            before, now = ({name: round(share, 4) for name, share in each.at(reached).items()} for each in (old, new))
            text = f"the shares were {before} and are {now} now"
            return [Difference(text, ("files", "pipeline", "weights"))] if before != now else []
        if (count := old.first_difference(new)) >= reached:
            return [Difference("the schedule differs from here on", (), is_ahead=True)]
        if len(old.points) == len(new.points) == 1:
            return [Difference(f"the mix's weights were {old.points[0]} and are {new.points[0]} now", ("weights",))]
        text = f"the schedule differs from {count:,.0f} {saved.by} on, and the run has had {reached:,.0f}"
        return [Difference(text, ("weights",))]
