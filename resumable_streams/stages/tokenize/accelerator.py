"""Putting the engine in a tokenizer's place: it loads in the background, and a sample of its ids is compared."""

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ...errors import ResumableError, logger
from . import engine
from .engine import Engine, Tokens

WORTH_LOADING = 2 << 20
"""The characters after which the engine is loaded. A resume's first batch, and a short run, have fewer."""
_CHECKED_AT_FIRST, _CHECKS_ONE_IN = 64 << 10, 4096  # characters; the tokenizer itself takes 50 times as long
_COST_OF_A_CHECK = 256


class Original(NamedTuple):
    """The user's tokenizer."""

    name: str
    ids_of: Callable[[str], Sequence[int]]
    file: Callable[[], str]
    splits_special_tokens: bool


class Accelerator:
    """All sources and lanes of a process that have the same tokenizer share one."""

    def __init__(self, key: Hashable) -> None:
        self.key, self._engine = key, list[Engine]()
        self._characters, self._credit = 0, float(_CHECKED_AT_FIRST)
        self._loading: threading.Thread | None = None

    def encode(self, texts: list[str], original: Original) -> list[Tokens] | None:
        """None until the engine has loaded, and for texts that it fails on. The original then gives ids or an error."""
        characters = sum(map(len, texts))
        if not self._engine:
            self._characters += characters
            if self._characters >= WORTH_LOADING and not self._loading:
                self._start_loading(original)
            return None
        try:
            found = self._engine[0](texts)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # a panic in Rust is no Exception
            return None
        for number, text in enumerate(texts):
            if engine.MISREAD in text:
                found[number] = np.array(original.ids_of(text), np.int64)
        self._credit += characters / _CHECKS_ONE_IN
        for text, ids in zip(texts, found):
            if self._credit <= 0:
                break
            self._credit -= len(text) + _COST_OF_A_CHECK
            if ids.tolist() != list(original.ids_of(text)):
                raise ResumableError(
                    f"{engine.NAME} gives other ids than {original.name} for the text that begins {text[:60]!r}. Pass "
                    "engine=False to tokenize or tokenize_chat, and resume; that needs no allow=. Earlier texts like "
                    "this one may have had wrong ids too."
                )
        return found

    def _start_loading(self, original: Original) -> None:
        def load(file: str) -> None:
            try:
                self._engine.append(engine.load(file, original.splits_special_tokens))
            except Exception as error:
                logger.warning("%s cannot load %s, which goes on by itself: %r", engine.NAME, original.name, error)

        engine.prepare()
        # No daemon: a thread that comes back from Rust while the interpreter goes down aborts the process.
        self._loading = threading.Thread(target=load, args=(original.file(),), name="resumable_streams", daemon=False)
        self._loading.start()

    def wait(self) -> None:
        """For a load that is under way."""
        if self._loading and self._loading is not threading.current_thread():
            self._loading.join()

    def __reduce__(self) -> tuple[object, ...]:
        return accelerator_for, (self.key,)


_accelerators: WeakValueDictionary[Hashable, Accelerator] = WeakValueDictionary()


def accelerator_for(key: Hashable) -> Accelerator:
    return _accelerators.setdefault(key, Accelerator(key))


def finish_loading() -> None:
    for each in list(_accelerators.values()):
        each.wait()


if hasattr(os, "register_at_fork"):  # a fork would copy the locks of a load, and not its thread
    os.register_at_fork(before=finish_loading)
