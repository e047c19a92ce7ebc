"""The sentences and the table that the text and the page share."""

from .findings import QUANTILES, Findings, SourcePreview

_SUFFIXES = ((1e12, " T"), (1e9, " B"), (1e6, " M"))
LENGTHS = "document tokens at " + " / ".join(f"{each:.0%}" for each in QUANTILES)


def amount(value: float) -> str:
    """
    >>> amount(1234), amount(12_340_000), amount(100e9)
    ('1,234', '12.3 M', '100 B')
    """
    return next(
        (f"{value / size:.3g}{suffix}" for size, suffix in _SUFFIXES if value >= 0.9995 * size), f"{value:,.0f}"
    )


def visible(text: str, kept: str = "") -> str:
    """With escapes for the characters that would steer a terminal, or turn the text around them."""
    return "".join(each if each.isprintable() or each in kept else ascii(each)[1:-1] for each in text)


def title(found: Findings) -> str:
    size = f"{amount(found.rows)} rows"
    size = size if found.tokens is None else f"{amount(found.tokens)} tokens in {size}"
    return f"The stream ENDS after {size}, before the budget" if found.ends_early else f"A run of {size}"


def table(found: Findings) -> list[list[str]]:
    rows = [["source", "tokens", "share", "epochs", "runs out", LENGTHS]]
    for name, each in found.sources.items():
        tokens = f"{amount(each.tokens)} ± {each.tokens_error / each.tokens:.1%}" if each.tokens else "-"
        epochs = f"{each.epochs:,.3g}" if each.epochs < 100 else f"{each.epochs:,.0f}"
        epochs += f" ± {each.epochs_error / each.epochs:.1%}" if each.epochs else ""
        lengths = " / ".join(f"{length:,}" for length in each.lengths) or "-"
        rows.append([visible(name), tokens, f"{each.share:.1%}", epochs, _end(each), lengths])
    return rows


def _end(source: SourcePreview) -> str:
    ends = []
    if source.first_epoch_ends is not None and source.epochs > 1 + 1e-6:
        ends.append(f"starts again at {amount(source.first_epoch_ends)}")
    if source.leaves is not None:
        ends.append(f"ends at {amount(source.leaves)}")
    return ", ".join(ends) or "no"


def packing(found: Findings) -> str | None:
    if found.padded is None:
        return None
    return (
        f"{found.padded:.1%} of the tokens are padding, {found.cut:.1%} are cut off from their document's start, and "
        f"{found.dropped:.1%} are dropped."
    )


def method(found: Findings) -> str:
    return (
        f"From a sample of {found.sampled:,} rows. A figure lies within its error in about 19 cases of 20, if the "
        "sampled places are like the rest."
    )
