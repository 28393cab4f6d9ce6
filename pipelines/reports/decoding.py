"""Ids back to text, a stretch of a document at a time."""

from collections.abc import Callable, Sequence
from itertools import groupby

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import ThdpackError

Decode = Callable[[list[int]], str]

_CONTEXT = 8  # tokens; enough for a character or a word that began before a stretch
_UNFINISHED = "\ufffd"


def decoder_for(dataset: Dataset) -> Decode | None:
    """By the tokenizer that the dataset stores, so nothing is downloaded. None if it has none."""
    record = dataset.manifest.tokenizer
    if record is None:
        return None
    if (text := dataset.tokenizer_json()) is None:
        return lambda ids: _decode_bytes(ids, record.eos_id)
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises no narrower kind
        raise ThdpackError(
            f"The tokenizer stored in {dataset.location} cannot be loaded: {error}. "
            "Pass --ids, or run: pip install --upgrade 'tokenizers<1'"
        ) from None

    def decode(ids: list[int]) -> str:
        runs = groupby(ids, lambda token: tokenizer.id_to_token(token) is not None)
        return "".join(
            tokenizer.decode(list(run), skip_special_tokens=False) if known else _named(list(run))
            for known, run in runs
        )

    return decode


def decode_stretch(decode: Decode, document: list[int], start: int, stop: int) -> str:
    """What `document[start:stop]` adds to the text. A character goes to the token that ends it."""
    context = max(0, start - _CONTEXT)
    before = decode(document[context:start]).rstrip(_UNFINISHED)
    text = decode(document[context:stop])
    if stop < len(document):
        text = text.rstrip(_UNFINISHED)
    shared = next((i for i, (a, b) in enumerate(zip(before, text, strict=False)) if a != b), None)
    return text[len(before) if shared is None else shared :]


def _decode_bytes(ids: list[int], eos_id: int | None) -> str:
    return "".join(
        bytes(run).decode(errors="replace") if is_byte else _named(list(run), eos_id)
        for is_byte, run in groupby(ids, lambda token: token < 256)
    )


def _named(ids: Sequence[int], eos_id: int | None = None) -> str:
    return "".join("<eos>" if token == eos_id else f"<id {token}>" for token in ids)
