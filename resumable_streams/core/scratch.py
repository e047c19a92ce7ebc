"""Copies of a user's function or dataset, for the calls that we make beyond those that give rows.

Such a call must not move a generator, add to a set of seen texts, or open a file that forked workers would then share.
A deep copy would duplicate models and corpora. So this copies generators, small containers and the objects around them.
"""

import ast
import copy
import itertools
import pickle
import random
from collections import deque
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, TypeVar, cast

import numpy as np
import torch

_T = TypeVar("_T")
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_DEPTH, _MOST_ITEMS, _MOST_OBJECTS = 5, 1_000_000, 2000


def scratch_copy(value: _T) -> _T:
    """A copy that gives what `value` would, and leaves it as it is.

    >>> seen = set()
    >>> scratch_copy(lambda text, seen=seen: seen.add(text))("a")
    >>> seen
    set()
    """
    return with_generators(value)[0]


def with_generators(value: _T) -> tuple[_T, list[object]]:
    """`scratch_copy`, and the random generators that the copy holds."""
    copier = _Copier()
    return cast(_T, copier.copy(value, _DEPTH)), copier.generators


def state_of(generator: object) -> bytes:
    if isinstance(generator, torch.Generator):  # the pickle of a tensor has its address
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(generator)


class _Copier:
    def __init__(self) -> None:
        self._copies: dict[int, tuple[object, object]] = {}
        """By id: the original, which keeps its id so, and the copy."""
        self.generators: list[object] = []

    def copy(self, value: object, depth: int) -> Any:
        if id(value) not in self._copies:
            if depth < 0 or len(self._copies) > _MOST_OBJECTS or isinstance(value, (str, int, float, bytes)):
                return value
            self._copies[id(value)] = (value, value)  # for a value that refers to itself
            self._copies[id(value)] = (value, self._new(value, depth - 1))
        return self._copies[id(value)][1]

    def _new(self, value: Any, depth: int) -> object:
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            self.generators.append(copy.deepcopy(value))
            return self.generators[-1]
        if type(value) is itertools.count:  # Python 3.14 cannot copy one
            return itertools.count(*ast.literal_eval(repr(value).removeprefix("count").replace(")", ",)")))
        if isinstance(value, FunctionType):
            return self._function(value, depth)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self._owner(value.__self__, depth))
        if type(value) is partial:
            arguments = [self.copy(each, depth) for each in value.args]
            return partial(self.copy(value.func, depth), *arguments, **self.copy(value.keywords, depth + 1))
        if type(value) is tuple and len(value) <= _MOST_OBJECTS // 10:
            return tuple(self.copy(each, depth) for each in value)
        if type(value).__module__ in ("builtins", "collections") and isinstance(value, (dict, list, set, deque)):
            return self._container(value, depth)
        return value if isinstance(value, random.Random) else self._instance(value, depth)

    def _owner(self, value: object, depth: int) -> object:
        """`random.random` and its like are methods of the global generator, which is seeded for each call."""
        is_global = value is random.seed.__self__ or value is np.random.rand.__self__  # type: ignore[attr-defined]
        return value if is_global else self.copy(value, depth)

    def _container(self, value: Any, depth: int) -> object:
        if len(value) > _MOST_ITEMS:
            return value
        own = copy.copy(value)
        if isinstance(value, (dict, list)) and len(value) <= _MOST_OBJECTS // 10:
            for key in value if isinstance(value, dict) else range(len(value)):
                own[key] = self.copy(value[key], depth)
        return own

    def _instance(self, value: object, depth: int) -> object:
        kind = type(value)
        is_plain = kind.__new__ is object.__new__ and not any(vars(each).get("__slots__") for each in kind.__mro__)
        # A finalizer would close what the copy shares with the original.
        if not is_plain or hasattr(kind, "__del__") or not (attributes := getattr(value, "__dict__", None)):
            return value
        own = object.__new__(kind)
        vars(own).update({name: self.copy(each, depth) for name, each in attributes.items()})
        return own

    def _function(self, function: FunctionType, depth: int) -> FunctionType:
        names = function.__globals__.keys() & _names_in(function.__code__)
        scope = {**function.__globals__, **{name: self.copy(function.__globals__[name], depth) for name in names}}
        cells = tuple(self._cell(cell, depth) for cell in function.__closure__ or ())
        defaults = tuple(self.copy(each, depth) for each in function.__defaults__ or ())
        own = FunctionType(function.__code__, scope, function.__name__, defaults, cells)
        own.__kwdefaults__ = self.copy(function.__kwdefaults__, depth + 1)
        vars(own).update(vars(function))
        return own

    def _cell(self, cell: CellType, depth: int) -> CellType:
        try:
            return CellType(self.copy(cell.cell_contents, depth))
        except ValueError:  # the variable has no value yet
            return cell


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))
