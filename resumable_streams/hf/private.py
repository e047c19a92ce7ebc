"""The names that `datasets` does not promise to keep. Each is looked up on first use, as in `private.table_cast`.

So a release that renames one fails only where that name is needed, and with an error that says what to install.
"""

import importlib
import inspect
from collections.abc import Collection
from typing import Any

import datasets

from ..errors import ResumableError

TESTED = "4.0 to 4.8, 5.1 or 5.2"
_NAMES = {
    "features.features": "cast_to_python_objects require_decoding require_storage_cast",
    "formatting": "get_format_type_from_alias get_formatter",
    "iterable_dataset": "_apply_async _apply_feature_types_on_example _rename_columns_fn _table_output_to_arrow "
    "add_column_fn identity_func",
    "streaming": "extend_dataset_builder_for_streaming",
    "table": "cast_table_to_features table_cast",
    "utils.file_utils": "_prepare_path_and_storage_options",
}
_MODULES = {name: f"datasets.{module}" for module, names in _NAMES.items() for name in names.split()}


def unexpected(finding: str) -> ResumableError:
    return ResumableError(
        f"This stream of datasets {datasets.__version__} has a shape that this release does not know: {finding}. Rows "
        f"could be lost if it were guessed at. Upgrade resumable_streams, or install datasets {TESTED}."
    )


def new_setting(holder: object, known: Collection[str]) -> str | None:
    """One that we would ignore, as `name=value`. A setting at its default is taken to change nothing."""
    parameters = inspect.signature(type(holder)).parameters
    for name, value in vars(holder).items():
        if name in known or name.startswith("_") or value is None:
            continue
        default = parameters[name].default if name in parameters else False
        if not (type(value) is type(default) and value == default):
            return f"{name}={value!r:.60}"
    return None


def node_class(name: str) -> type | None:
    """The class of a node of the stream's tree, if this release of `datasets` has one of that name."""
    return getattr(importlib.import_module(datasets.IterableDataset.__module__), name, None)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    try:
        value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    except (ImportError, AttributeError) as error:
        raise unexpected(f"{_MODULES[name]}.{name} is missing") from error
    return value
