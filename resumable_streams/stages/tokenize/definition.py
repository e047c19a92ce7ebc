"""What a tokenizer's file says about it: a hash of all that decides its ids, and its kind."""

from typing import NamedTuple

import msgspec
import xxhash

_UNSET = tuple(map(msgspec.Raw, (b"null", b"false", b'""')))

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "Llama 3": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*{_SPACES}",
    "Qwen 2": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*{_SPACES}",
    "Qwen 3.5": rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*{_SPACES}",
    "o200k": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{_SPACES}"
    ),
    "Tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{_SPACES}",
}
"""By which tokenizers split a text into words. `tests/stages/test_engine.py` tries each on hard strings."""

_BYTES, _WORDS_OF_GPT2 = {"type": "ByteLevel"}, {"type": "ByteLevel", "use_regex": True}
_TESTED_SPLITS = [
    [_WORDS_OF_GPT2],
    [{"type": "Digits", "individual_digits": True}, _WORDS_OF_GPT2],
    *([{"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated"}, _BYTES] for each in PATTERNS.values()),
]
_TESTED_NORMALIZERS = [[], [{"type": "NFC"}]]
_TESTED_SETTINGS = {"type", "vocab", "merges", "ignore_merges"}
_TESTED_FLAGS = {"id", "content", "special", "normalized", "lstrip", "rstrip"}


class Definition(NamedTuple):
    digest: str
    """Without the decoder, padding and truncation, which change no id here. `Encoder.digest` has the post-processor."""
    is_tested_kind: bool = False
    """Whether it is a byte-level BPE of a kind whose ids the engine, and a cut into pieces, are known to keep."""
    normalizes: bool = False
    trims_offsets: bool = False


class _TokenizerFile(msgspec.Struct):
    model: dict[str, msgspec.Raw]
    """The vocabulary and the merges are hashed as they are written, since parsing them takes as long as a resume."""
    version: str = "1.0"
    added_tokens: list[dict[str, object]] = []
    normalizer: object = None
    pre_tokenizer: object = None
    post_processor: msgspec.Raw = msgspec.Raw(b"null")


def definition_of(text: str | bytes, splits_special_tokens: bool) -> Definition:
    file = msgspec.json.decode(text, type=_TokenizerFile)
    model = {name: value for name, value in file.model.items() if value not in _UNSET}
    rules = _without_unset([file.added_tokens, file.normalizer, file.pre_tokenizer, splits_special_tokens])
    digest = xxhash.xxh3_64_hexdigest(msgspec.json.encode([model, rules], order="sorted"))
    if file.version != "1.0":  # `tokenizers` 1.x writes the same tokenizer in another way
        return Definition(f"{file.version}:{digest}")
    normalizers = _steps(file.normalizer, "normalizers")
    is_tested = (
        model.get("type") == msgspec.Raw(b'"BPE"')
        and model.keys() <= _TESTED_SETTINGS
        and normalizers in _TESTED_NORMALIZERS
        and _steps(file.pre_tokenizer, "pretokenizers") in _TESTED_SPLITS
        and _are_simple(file.added_tokens)
    )
    return Definition(digest, is_tested, bool(normalizers), b'"trim_offsets":true' in bytes(file.post_processor))


def _are_simple(added_tokens: list[dict[str, object]]) -> bool:
    """Whether no two can compete for a character. The engine would not always choose as `tokenizers` does."""
    flags = {name for token in added_tokens for name in token if token[name]}
    normalized, others = (
        tuple(str(token["content"]) for token in added_tokens if bool(token.get("normalized")) == is_normalized)
        for is_normalized in (True, False)
    )
    if flags & {"lstrip", "rstrip"} and any(text != text.strip() for text in normalized + others):
        return False
    return flags <= _TESTED_FLAGS and not (_may_begin_in(normalized, others) or _may_begin_in(others, normalized))


def _may_begin_in(tokens: tuple[str, ...], others: tuple[str, ...]) -> bool:
    inner = set("".join(other[1:] for other in others))
    return any(token[:1] in inner or token.startswith(others) for token in tokens)


def are_comparable(digest: str, other: str) -> bool:
    """Whether they are of files of one version."""
    return digest.rpartition(":")[0] == other.rpartition(":")[0]


def _steps(component: object, key: str) -> object:
    if not isinstance(component, dict):
        return []
    return _without_unset(component[key] if component.get("type") == "Sequence" else [component])


def _without_unset(value: object) -> object:
    """A later release of `tokenizers` may write a new setting, which is off."""
    if isinstance(value, dict):
        return {name: _without_unset(each) for name, each in value.items() if each and name != "trim_offsets"}
    return list(map(_without_unset, value)) if isinstance(value, list) else value
