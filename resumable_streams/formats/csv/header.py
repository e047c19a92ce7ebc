"""Noticing a CSV header that the options of `load_dataset` do not fit."""

from collections.abc import Sequence

from ...errors import WrongOptionError, bad_data

_SEPARATORS = ";\t|,"
_UNNAMED, _ROW_LABEL = "Unnamed: ", "__index_level_"


def header_problem(names: Sequence[str], sep: str | None, skiprows: object) -> str | None:
    """What is wrong with a header that has these names, and the argument to pass."""
    names = [name for name in names if not name.startswith(_ROW_LABEL)]
    if not names:
        return None
    skip = f"skiprows={skiprows + 1 if isinstance(skiprows, int) else 1}"
    others_are_empty = all(name.startswith(_UNNAMED) for name in names[1:])
    if names[0].lower().startswith("sep=") and len(names[0]) <= 5 and others_are_empty:
        return f"the file starts with Excel's sep= line. Pass sep={names[0][4:] or sep!r} and {skip} to load_dataset."
    # Among several names a comma is common, as in "price, EUR".
    text, others = "".join(names), [each for each in (_SEPARATORS if len(names) == 1 else ";\t") if each != sep]
    if (count := text.count(other := max(others, key=text.count))) and count >= len(names) - 1:
        return (
            f"the header seems to have another separator: {list(names)!r:.80}. Pass sep={other!r} to load_dataset, or "
            f"{skip} if it is a title. If it is right, pass names=[...] and header=0."
        )
    if len(names) > 1 and (others_are_empty or _has_gap(names)):
        return (
            f"the file seems to start with a title or a row of headings, {names[0]!r:.80}. Pass {skip} to "
            "load_dataset. If that is the header, pass usecols=[...] with the columns that you need."
        )
    if len(names) > 1 and all(name.startswith(" ") for name in names[1:]):
        return "a space follows each separator, which breaks quotes. Pass skipinitialspace=True to load_dataset."
    return None


def _has_gap(names: Sequence[str]) -> bool:
    """Whether a column without a name lies between two that have one, as under merged cells."""
    named = [index for index, name in enumerate(names) if not name.startswith(_UNNAMED)]
    return bool(named) and any(names[index] == f"{_UNNAMED}{index}" for index in range(named[0], named[-1]))


def check_header(file: str, names: Sequence[str], sep: str | None, skiprows: object) -> None:
    if problem := header_problem(names, sep, skiprows):
        raise bad_data(file, 0, problem, WrongOptionError)
