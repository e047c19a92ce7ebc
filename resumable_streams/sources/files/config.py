"""A source of files as a state knows it."""

import msgspec

from ...core.config import Fields, changed_arguments, some
from ...errors import StateMismatchError
from ...formats.base import RowOptions
from ..config import ALL_ROWS, SourceConfig
from .file_list import FileList, FileSummary, unpack
from .hold_out import Split


class FilesConfig(SourceConfig, frozen=True, kw_only=True, tag="files"):
    format: str
    options: RowOptions = msgspec.field(default_factory=dict)
    """A state has each of them as a field of its own."""
    streams: int | msgspec.UnsetType = msgspec.UNSET
    """Under a shuffle, how many files a lane has open at a time."""
    summary: FileSummary = msgspec.field(name="files")
    features: str | None = None
    skips: bool = False
    """Whether bad records are skipped under reading rules 1. Those give them no numbers, so its ledger needs them."""
    transcoded: bool = False
    """Whether the files are text in another encoding than UTF-8, which no lane can enter in the middle."""
    is_part: bool = False
    """Whether it stands for files that have left their source."""
    splits: tuple[Split, ...] = ()
    """The hold-outs that `split` has taken from it, the earliest first."""
    is_held_out: bool = False
    """Whether it has only the rows of the last of them."""

    def saved(self) -> Fields:
        fields = super().saved()
        fields.pop("options", None)
        return fields | self.options

    @classmethod
    def parse(cls, fields: Fields) -> "FilesConfig":
        known = {"kind", *cls.__struct_encode_fields__}
        options = {name: value for name, value in fields.items() if name not in known}
        return super().parse({**{name: fields[name] for name in known & fields.keys()}, "options": options})

    def on_any_rank(self) -> Fields:
        return {**self.saved(), "files": self.summary["digest"]}  # each rank may read a copy of its own

    def arguments(self) -> Fields:
        # A shuffled concatenation sorts its sources by this as text, so the order of the keys is fixed.
        arguments: Fields = {"format": self.format, **self.options}
        if self.is_shuffled:
            arguments |= {"seed": self.seed, "streams": self.streams}
        if self.rows != ALL_ROWS:
            arguments["rows"] = list(self.rows)
        if self.splits:
            arguments["splits"] = [self.splits, self.is_held_out]
        return arguments

    def part(self, files: FileList) -> "FilesConfig":
        """For some of its files, which have left it."""
        return self.but(summary=files.summary, rows=ALL_ROWS, splits=(), is_held_out=False, features=None, is_part=True)

    @property
    def most_open(self) -> int:
        return self.streams or 1

    @property
    def is_known(self) -> bool:
        return bool(self.summary["root"])

    @property
    def selection(self) -> str:
        words = [f"without the rows of split({rows}, seed={seed})" for rows, seed in self.splits]
        if self.is_held_out:
            words[-1] = words[-1].replace("without", "only")
        return ", ".join(filter(None, [super().selection, *words]))

    @property
    def label(self) -> str:
        return "decode"

    @property
    def title(self) -> str:
        root, count = self.summary["root"], self.summary["count"]
        if not root:
            return "an iterable" if self.format == "iterable" else "a generator"
        first = unpack(self.summary["list"])[0].name if "list" in self.summary and count else "*"
        return root + first + (f" ({count:,} files)" if count != 1 else "")

    def refuse_other_records(self, saved: "FilesConfig", title: str) -> None:
        old, new = ({"format": each.format, **each.options} for each in (saved, self))
        if old == new:
            return
        if "num_shards" in old and "num_shards" in new:
            raise StateMismatchError(
                f"The iterable had {old['num_shards']} shards when this state was saved and has {new['num_shards']} "
                "now. Only it can read the states of those shards, so no allow= permits that. Restore num_shards."
            )
        raise StateMismatchError(
            f"{some(changed_arguments('load_dataset', old, new))}. That decides which records of {title} "
            "are rows, so no allow= permits it. Restore the option. To drop rows, add ds.filter(...) and pass "
            'allow={"pipeline"}.'
        )
