"""What a framework says when packed documents are to stay apart, and cannot."""

from ..errors import ResumableError, warn

CONTEXT_PARALLELISM = "context parallelism replaces the model's mask by a causal one, so each sees those before it"
WITHOUT_POSITION_IDS = "To pack without that promise, leave position_ids=True out of pack."


def refuse_leak(cause: str, remedy: str, began: int) -> None:
    """A run that began before format 3 has trained like this so far, and goes on."""
    problem = f"The documents of a packed row are to be kept apart, but {cause}."
    if began >= 3:
        raise ResumableError(f"{problem} {remedy}")
    warn(f"{problem} This run began before that was checked, and goes on. {remedy}")
