"""The settings of `pack`, and those of them that it takes from the tokenizers below it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from ...core.config import Config
from ...core.defaults import RULES, Defaults
from ...ledger.counters import mix_names
from ...ledger.origins import Origin
from ..marks import LABELS

Overflow = Literal["split", "truncate", "drop"]
FROM_TOKENIZER: Literal["tokenizer"] = "tokenizer"
EndToken = int | Literal["tokenizer"] | None
EVERY_SOURCE = ""


class PackConfig(Config, frozen=True, tag="pack"):
    notes = ("ends_by_tokenizer",)
    shown = ("length", "strategy", "overflow")

    length: int
    column: str
    eos_token_id: int | list[int] | None
    """A list for a mix whose tokenizers have different ones."""
    ends_by_tokenizer: bool = False
    overflow: Overflow = "split"
    pad_token_id: int | None = None
    """None if the last partial row is dropped."""
    labels: bool | None = None
    """None under rules 2."""
    rules: int = 2
    strategy: Literal["concatenate", "best_fit"] = "concatenate"
    window: int | None = None


class SpecialTokens(NamedTuple):
    """Of the tokenizers below `pack`."""

    ends: Mapping[str, int]
    """By the name of a source in a mix, or else under `EVERY_SOURCE`. A source of ids made elsewhere has none."""
    padding: int | None
    blanks: frozenset[int]
    """As in `Tokenize.blank_tokens`."""


@dataclass(frozen=True, kw_only=True)
class Packing:
    length: int
    column: str
    tokens_below: SpecialTokens
    eos_token_id: EndToken
    pad_token_id: int | None
    overflow: Overflow
    columns: Mapping[str, float] = field(default_factory=dict)
    """The columns that run along the tokens, with their padding values."""
    labels: bool
    position_ids: bool
    segment_ids: bool
    source_names: Sequence[str] = ()
    """Those of the mix below, if rows are to have "source_ids"."""
    left_out: frozenset[str]
    """The arguments that the user left at their defaults."""
    labels_for_collator: bool = False
    """Whether rows get labels although `labels` is False, since the collator would make wrong ones by itself."""
    rules: int = RULES
    """Under rules 2, every document gets its end token, padding within documents is packed, other columns are dropped
    without a word, a row may have nothing to learn, and the last partial row is kept only with a `pad_token_id`."""

    @property
    def gives_labels(self) -> bool:
        return self.labels or self.labels_for_collator

    @property
    def drops_rows_without_loss(self) -> bool:
        return self.labels and self.rules >= 3

    @property
    def pads_last_row(self) -> bool:
        return self.pad_token_id is not None or self.rules >= 3

    @property
    def padding_token(self) -> int:
        own_end = self.eos_token_id if isinstance(self.eos_token_id, int) else None
        choices = [self.pad_token_id, own_end]
        if self.rules >= 3:
            choices = [self.pad_token_id, self.tokens_below.padding, own_end, *self._ends_below]
        return next((token for token in choices if token is not None), 0)

    @property
    def _ends_below(self) -> list[int]:
        return sorted(set(self.tokens_below.ends.values()))

    def end_token(self, origin: Origin) -> int | None:
        """Of the document that comes from `origin`."""
        if not isinstance(self.eos_token_id, str):
            return self.eos_token_id
        ends = self.tokens_below.ends
        if not ends or EVERY_SOURCE in ends:
            return ends.get(EVERY_SOURCE)
        return next((ends[name] for name in mix_names(origin) if name in ends), None)

    def config(self, window: int | None) -> PackConfig:
        """Only best fit has a `window`."""
        end: int | list[int] | None
        if not isinstance(self.eos_token_id, str):
            end = self.eos_token_id
        elif len(self._ends_below) > 1:
            end = self._ends_below
        else:
            end = next(iter(self._ends_below), None)
        return PackConfig(
            length=self.length,
            column=self.column,
            eos_token_id=end,
            ends_by_tokenizer=self.eos_token_id == FROM_TOKENIZER,
            overflow=self.overflow,
            pad_token_id=self.padding_token if self.pads_last_row else None,
            labels=self.labels if self.rules >= 3 else None,
            rules=self.rules,
            strategy="best_fit" if window else "concatenate",
            window=window,
        )

    def defaults(self) -> Defaults:
        values = {"eos_token_id": self.eos_token_id, "pad_token_id": self.pad_token_id, "labels": self.labels}
        return Defaults({name: value for name, value in values.items() if name in self.left_out}, self.rules)

    def defaults_in(self, saved: PackConfig, features: str | None, *, has_other_tokenizer: bool) -> Defaults:
        # Format 2 shows whether there were labels only in the features of the whole stream.
        had_labels = f"{LABELS}: " in (features or "") and LABELS not in self.columns
        values: dict[str, int | None] = {"labels": had_labels if saved.labels is None else saved.labels}
        if not has_other_tokenizer:
            if not saved.ends_by_tokenizer and not isinstance(saved.eos_token_id, list):
                values["eos_token_id"] = saved.eos_token_id
            if saved.pad_token_id != self.padding_token or saved.rules < 3:
                values["pad_token_id"] = saved.pad_token_id
        return Defaults(values, saved.rules)

    def with_defaults(self, defaults: Defaults) -> "Packing":
        values = {name: value for name, value in defaults.values.items() if name in self.left_out}
        return replace(self, **values, rules=defaults.rules)  # type: ignore[arg-type]
