"""A saved run keeps the defaults and the rules that it began with, so that it goes on with the same tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from ..core.defaults import RULES, Defaults, HasDefaults
from ..core.node import Node
from ..core.plan import Plan
from ..errors import logger
from ..sources.base import corpora_in
from ..sources.files.corpus import Corpus
from ..stages import version1, version2

Names = tuple[str, ...]
"""Of the sources of the mixes that a stage is in, from the outermost."""


class Beginning(NamedTuple):
    """All that a load has taken over from a run, apart from its position and what it had found out by reading."""

    began: int
    order: int
    """The version of `Plan.rules`."""
    features: str | None
    defaults: Sequence[Defaults]
    """Of each stage that has some, from the sources up."""

    @classmethod
    def of(cls, plan: Plan) -> "Beginning":
        return cls(plan.began, plan.rules.version, plan.features, [each for _, each in _stages(plan.root)])

    @classmethod
    def most_bytes(cls, plan: Plan) -> int:
        return 1024 + 128 * len(list(_stages(plan.root)))

    def encoded(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decoded(cls, data: bytes) -> "Beginning":
        return msgspec.msgpack.decode(data, type=cls)

    def given_to(self, plan: Plan) -> Plan:
        """`plan` is that of the stream as the user built it."""
        defaults = iter(self.defaults)
        root = _with_defaults(plan.root, lambda node, names: next(defaults))
        plan = replace(plan, root=root, began=self.began, features=self.features)
        return with_order(plan, self.order)


def with_order(plan: Plan, version: int) -> Plan:
    """`version` is that of the saved run's `Rules`."""
    if version == 1:
        return version1.as_released(plan)
    return version2.as_released(plan) if version == 2 else plan


def with_saved_defaults(plan: Plan, saved_plan: Plan) -> Plan:
    """Each stage takes them from the saved stage in its place, or else from another one like it."""
    saved = list(_saved_stages(saved_plan.root, ()))

    def defaults_for(node: HasDefaults, names: Names) -> Defaults | None:
        alike = [(place, stage) for place, stage in saved if stage.kind == node.kind]
        for place, stage in sorted(alike, key=lambda each: each[0] != names):
            if found := node.defaults_in(stage, saved_plan.features):
                if place == names and len(alike) > 1:  # a second such stage above this one gets the next
                    saved.append(saved.pop(saved.index((place, stage))))
                return found
        return None

    root = _with_defaults(plan.root, defaults_for)
    has_other_columns = any("labels" in values for _, values in _kept_arguments(plan.root, root))
    features = saved_plan.features if has_other_columns else plan.features
    return replace(plan, root=root, features=features, began=saved_plan.began)


def with_present_rules(plan: Plan) -> Plan:
    return replace(plan, root=_with_defaults(plan.root, lambda node, names: Defaults({}, RULES)))


def following(hold_out: Plan, run: Plan) -> Plan:
    """A hold-out, with the defaults under which `run` began. Its loss would otherwise jump at an upgrade."""
    if run.began >= 3:
        return hold_out
    stages = list(_stages(run.root))

    def defaults_for(node: HasDefaults, names: Names) -> Defaults:
        old = node.defaults_of_format_2()
        own = next((defaults for stage, defaults in stages if stage.kind == node.kind), old)
        return Defaults({**old.values, **own.values}, own.rules)

    return with_order(replace(hold_out, root=_with_defaults(hold_out.root, defaults_for)), max(2, run.rules.version))


def report_kept_defaults(built: Plan, restored: Plan) -> None:
    calls = [
        f"{node.kind}({', '.join(f'{name}={value!r}' for name, value in values.items())})"
        for node, values in _kept_arguments(built.root, restored.root)
    ]
    old_rules = [node.kind for node, defaults in _stages(restored.root) if defaults.rules < RULES]
    if restored.rules.version < RULES and any(map(_could_be_sliced, corpora_in(restored.root))):
        old_rules.append("shuffle")
    kept = list(dict.fromkeys(calls))
    if old_rules:
        kept.append(f"the earlier rules of {' and '.join(dict.fromkeys(old_rules))} until its pipeline is changed")
    if kept:
        logger.warning(
            "This run keeps what it began with: %s. That keeps its tokens, not a wrong loss; see CHANGELOG.md.%s",
            "; ".join(kept),
            " Write those arguments for a hold-out that you evaluate in a loop of your own." if calls else "",
        )


def _could_be_sliced(corpus: Corpus) -> bool:
    return corpus.config.is_shuffled and all(map(corpus.splits, corpus.whole_files.values()))


def _kept_arguments(built: Node, restored: Node) -> Iterator[tuple[Node, dict[str, object]]]:
    """For each stage, the arguments that have another value than they would in a new run."""
    for (node, new), (_, kept) in zip(_stages(built), _stages(restored)):
        if values := {name: value for name, value in kept.values.items() if value != new.values[name]}:
            yield node, dict(values)


def _stages(node: Node) -> Iterator[tuple[Node, Defaults]]:
    for parent in node.parents:
        yield from _stages(parent)
    if isinstance(node, HasDefaults) and (defaults := node.defaults()):
        yield node, defaults


def _saved_stages(node: Node, names: Names) -> Iterator[tuple[Names, Node]]:
    for index, parent in enumerate(node.parents):
        yield from _saved_stages(parent, (*names, *node.parent_names[index : index + 1]))
    yield names, node


def _with_defaults(node: Node, choose: Callable[[HasDefaults, Names], Defaults | None], names: Names = ()) -> Node:
    """From the sources up, since the defaults of `pack` depend on those of the tokenizers below it."""
    if not any(_stages(node)):
        return node
    parents = []
    for index, parent in enumerate(node.parents):
        parents.append(_with_defaults(parent, choose, (*names, *node.parent_names[index : index + 1])))
    node = replace(node, parents=tuple(parents))
    if isinstance(node, HasDefaults) and node.defaults() and (defaults := choose(node, names)):
        return node.with_defaults(defaults)
    return node
