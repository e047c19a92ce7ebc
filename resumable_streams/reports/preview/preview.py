"""The result of `stream.preview`."""

import os

import fsspec

from .findings import Findings
from .page import as_page, as_part_of_a_page
from .text import as_text


class Preview(Findings):
    """What a run would get. It prints as text, and a notebook shows it as HTML."""

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_part_of_a_page(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page, which needs no other file. It has some text of the corpus.

        >>> rs.resumable([{"input_ids": [1, 2, 3]}]).preview().save("preview.html")
        """
        with fsspec.open(os.fspath(path), "w", encoding="utf-8") as file:
            file.write(as_page(self))
