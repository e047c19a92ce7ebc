"""Stages in the words that the user wrote them in."""

from ..core.description import Description
from ..stages.convert import Convert
from ..stages.interleave.node import Interleave
from ..stages.map import Filter, Map
from ..stages.mix.node import Mix
from ..stages.pack.base import Pack
from ..stages.shuffle import Shuffle

_NOT_ARGUMENTS = {
    *("kind", "facts", "from", "is_part"),
    # What `Node.metadata` gives:
    *("files", "features", "skips", "glimpse", "weights", "by_size", "function", "names", "schedule", "max_epochs"),
    "ends_by_tokenizer",
}
_NAMES = {
    "interleave": "interleave_datasets",
    "concatenate": "concatenate_datasets",
    "concatenate_columns": "concatenate_datasets(axis=1)",
    "batch_by_column": "batch",
    "select": "take or skip",
}
_SHOWN = {
    Shuffle.kind: ("seed", "buffer_size"),
    Pack.kind: ("length", "strategy", "overflow"),
    Mix.kind: ("by",),
    "repeat": ("num_times",),
    "take": ("count",),
    "batch_by_column": ("by_column",),
}


def arguments_of(stage: Description) -> dict[str, object]:
    arguments = {name: value for name, value in stage.items() if name not in _NOT_ARGUMENTS}
    return dict(sorted(arguments.items()))


def mixes_by_size(stage: Description) -> bool:
    """Whether it is a shuffled concatenation. Version 1 shows that only by weights that count bytes."""
    if stage["kind"] != Interleave.kind or "seed" not in stage:
        return False
    has_sizes = stage.get("by_size") or sum(stage["weights"]) > len(stage["weights"])
    return has_sizes and arguments_of(stage)["stopping_strategy"] == "all_exhausted_without_replacement"


def name_of(stage: Description) -> str:
    """As in `map(tokenize)`."""
    kind = stage["kind"]
    if kind in (Map.kind, Filter.kind):
        return f"{kind}({stage.get('function')})"
    if "chat_template" in stage:
        return "tokenize_chat"
    if kind == Convert.kind:
        verb, _, columns = str(arguments_of(stage)["change"]).partition(" ")
        return f"{verb}_columns({columns})"
    return _NAMES["concatenate"] if mixes_by_size(stage) else _NAMES.get(kind, kind)


def call_of(stage: Description) -> str:
    """As in `shuffle(seed=0, buffer_size=1000)`."""
    arguments, shown = arguments_of(stage), _SHOWN.get(stage["kind"])
    return name_of(stage) + (
        f"({', '.join(f'{name}={arguments[name]!r}' for name in shown if name in arguments)})" if shown else ""
    )


def changed_arguments(name: str, old: dict[str, object], new: dict[str, object]) -> list[str]:
    changed = [each for each in sorted({*old, *new}) if old.get(each, ...) != new.get(each, ...)]
    if "batched" in changed:  # a plain map has a batch size that the user never gave
        changed = [each for each in changed if each != "batch_size"]

    def shown(arguments: dict[str, object], argument: str) -> str:
        return repr(arguments[argument]) if argument in arguments else "not set"

    return [f"{each} of {name} was {shown(old, each)} and is {shown(new, each)} now" for each in changed]


def some(findings: list[str], most: int = 3) -> str:
    more = f"; and {len(findings) - most:,} more" if len(findings) > most else ""
    return "; ".join(findings[:most]) + more
