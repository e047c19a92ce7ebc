"""Going back from addresses to the whole rows of a source."""

from collections.abc import Collection, Iterator, Sequence

from ..core.block import Row
from ..core.position import Position
from ..ledger.origins import Address


class Fetcher:
    """Each source makes its own, for `stream.fetch` and `stream.documents`."""

    files: Collection[str]
    """The `Address.file` of its rows."""
    is_addressable = True
    """Whether an address is sure to lead back to its row."""

    def rows(self, file: str, addresses: Collection[Address]) -> Iterator[tuple[Address, Row]]:
        """Those of the addresses in `file` that have a row. One comes once for each shard that has a row there."""
        raise NotImplementedError

    def offsets(self, file: str, addresses: Sequence[Address]) -> list[int | None]:
        """As a `Place` has them. None where it is plain, without reading, that no row has the address."""
        raise NotImplementedError

    def has_path(self, file: str) -> bool:
        """Whether `file` means the same in any source."""
        return False

    def is_cheap(self, file: str) -> bool:
        """Whether to read a few rows of `file` only to check their addresses."""
        return False

    def is_ambiguous(self, file: str) -> bool:
        """Whether several of its rows can have one address."""
        return False

    def lacks(self, address: Address) -> str:
        """Why there is no row at the address."""
        raise NotImplementedError

    def note_position(self, position: Position) -> None:
        """A lane has stood here, which may tell `rows` where it can enter a file."""

    def decoded(self, row: Row, address: Address) -> Row:
        """A row as the source node gave it, in the form that `rows` has."""
        return row
