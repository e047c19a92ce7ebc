"""A config: the settings of one node, which a state saves, a load compares and a message prints."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import ClassVar, NamedTuple, TypedDict, TypeVar

import msgspec

Fields = dict[str, object]
"""A config as JSON."""
Facts = Mapping[str, object]
"""What a node has found out by reading. A node that has any gives them a `TypedDict`."""
Description = TypedDict("Description", {"kind": str, "from": list["Description"], "facts": Facts}, total=False)
"""A node and its parents as a state holds them. The fields of the node's config are further keys."""

_C = TypeVar("_C", bound="Config")
_fields_of = cache(msgspec.structs.fields)


class Difference(NamedTuple):
    """Between a saved run and the present one."""

    text: str
    allowed_by: tuple[str, ...] = ("pipeline",)
    """Any one of these in `allow=` permits it."""
    only_warns: bool = False
    """Whether the run goes on at the saved position if it is not allowed."""
    hint: str = ""
    is_ahead: bool = False
    """Whether it concerns only what is still to come, and so needs no `allow=`."""


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="kind"):
    """Each kind of node has a subclass, whose tag is the kind. States hold the field names and leave out defaults.

    >>> class EveryConfig(Config, frozen=True, tag="every"):
    ...     shown = ("step",)
    ...     step: int
    >>> EveryConfig(step=3).saved(), EveryConfig(step=3).call
    ({'kind': 'every', 'step': 3}, 'every(step=3)')
    >>> [each.text for each in EveryConfig(step=3).differences_from(EveryConfig(step=2))]
    ['step of every was 2 and is 3 now']
    """

    notes: ClassVar[tuple[str, ...]] = ()
    """The saved fields that are no `arguments`. A load compares them by rules of their own, or not at all."""
    shown: ClassVar[tuple[str, ...]] = ()
    """The arguments that `call` spells out."""
    runs_function: ClassVar[bool] = False
    """Whether the node calls a function of the user's, which may have been edited without any sign here."""
    reseeds_below: ClassVar[bool] = False
    """Whether the random stages below it were given its seed."""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def but(self: _C, **changes: object) -> _C:
        return msgspec.structs.replace(self, **changes)

    def saved(self) -> Fields:
        fields: Fields = msgspec.json.decode(msgspec.json.encode(self))
        # msgspec's omit_defaults goes by identity, so a copy of a default would be saved, and seem to differ.
        for field in _fields_of(type(self)):
            if getattr(self, field.name) == field.default:
                fields.pop(field.encode_name, None)
        return fields

    @classmethod
    def parse(cls: type[_C], fields: Fields) -> _C:
        """The reverse of `saved`."""
        return msgspec.convert(fields, cls, strict=False)  # earlier formats can have 10000.0 for a count

    def on_any_rank(self) -> Fields:
        """`saved`, without what may differ between ranks that divide the same data in the same way."""
        return self.saved()

    def arguments(self) -> Fields:
        """What must stay the same for a position to keep its meaning."""
        return {name: value for name, value in self.saved().items() if name != "kind" and name not in self.notes}

    @property
    def seed_or_unset(self) -> int | msgspec.UnsetType | None:
        """Its field `seed`. That is None where the user gave no seed, and unset for a node that draws no numbers."""
        return getattr(self, "seed", msgspec.UNSET)

    @property
    def mixture(self) -> object:
        """The notes that decide which parent each row comes from."""
        return None

    @property
    def name(self) -> str:
        """As the user wrote it, such as `map(tokenize)`."""
        return self.kind

    @property
    def call(self) -> str:
        """Such as `shuffle(seed=0, buffer_size=1000)`."""
        if not self.shown:
            return self.name
        arguments = self.arguments()
        return f"{self.name}({', '.join(f'{name}={arguments[name]!r}' for name in self.shown if name in arguments)})"

    @property
    def label(self) -> str:
        """What a profile calls the node's work."""
        return self.kind

    @property
    def identity(self) -> str:
        """The same for two stages if nothing shows that they differ, apart from their `mixture`."""
        return str((self.kind, sorted(self.arguments().items()), self.name))

    def as_written(self, above: Sequence["Config"]) -> "Config | None":
        """Without what the stages `above` have done to it. None for a stage that the user did not write."""
        return self

    def differences_from(self: _C, saved: _C) -> list[Difference]:
        return [Difference(text) for text in changed_arguments(self.name, saved.arguments(), self.arguments())]


def changed_arguments(name: str, old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    def shown(arguments: Mapping[str, object], argument: str) -> str:
        return repr(arguments[argument]) if argument in arguments else "not set"

    changed = [each for each in sorted({*old, *new}) if old.get(each, ...) != new.get(each, ...)]
    return [f"{each} of {name} was {shown(old, each)} and is {shown(new, each)} now" for each in changed]


def some(findings: list[str], most: int = 3) -> str:
    more = f"; and {len(findings) - most:,} more" if len(findings) > most else ""
    return "; ".join(findings[:most]) + more
