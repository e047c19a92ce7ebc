"""Keeping a forked worker from waiting for the tokenizer's threads, which a fork does not copy.

`tokenizers` turns its threads off in the child of a process that has used them, but only if TOKENIZERS_PARALLELISM is
not set. So that variable is hidden for the moment of a fork.
"""

import os

_VARIABLE = "TOKENIZERS_PARALLELISM"
_OFF = ("", "off", "false", "f", "no", "n", "0")
_hidden: list[str] = []


def _hide() -> None:
    if os.environ.get(_VARIABLE, "").lower() not in _OFF:
        _hidden.append(os.environ.pop(_VARIABLE))


def _put_back() -> None:
    if _hidden:
        os.environ[_VARIABLE] = _hidden.pop()


def let_tokenizers_see_forks() -> None:
    if hasattr(os, "register_at_fork"):
        # In the child the variable stays unset, which means threads unless `tokenizers` has turned them off.
        os.register_at_fork(before=_hide, after_in_parent=_put_back, after_in_child=_hidden.clear)
