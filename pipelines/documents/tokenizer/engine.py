"""Texts to flat ids: `fastokens` for as long as it agrees with `tokenizers`, the reference.

The fast engine is tried on awkward text when it is loaded, and then on a sample of every batch. A
sample depends on its batch alone and a fall-back lasts for one task, so ids never depend on which
worker ran what.
"""

import re
from contextlib import suppress
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from thdpack.pipelines.documents.tokenizer.byte_level import alphabet, bytes_json
from thdpack.pipelines.documents.tokenizer.fast import Fast, Lengths
from thdpack.pipelines.documents.tokenizer.reference import Ids, Reference
from thdpack.pipelines.documents.tokenizer.spec import TokenizerSpec

_AWKWARD = (
    "",
    " ",
    "  It's 12345.678, I'LL say  \t\n\n  they've\r\n\r\n/* x_y */ fooBar  9 ",
    "café cafe\u0301 Straße İstanbul ﬁ ２０ ½ Ⅷ ٣ 中文，日本語 한국어 हिन्दी ไทย",
    "\x00\x04\x1c\x7f \x1f\n",
    "a \x85\xa0\u180e\u200b\u2028\u3000\ufeff\ufffd ▁a 👩\u200d👩\u200d👧🇫🇷",
    "a" * 70 + " " * 70 + "=" * 70 + "\n" * 9,
)
_FIRST_SAMPLE, _LATER_SAMPLES = 1024, 128  # characters in each part of a batch's sample
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


class Loaded:
    """One tokenizer in both engines. `fast` is None if `refusal` says why it cannot be used."""

    def __init__(self, definition: str) -> None:
        self.definition = definition
        self.reference = Reference(definition)
        self.fast: Fast | None = None
        self.refusal = ""
        some_added = [token.content for token in self.reference.added.values()]
        spelled = [f"{token}a {token} b\n{token}\n" for token in some_added[:4] + some_added[-4:]]
        try:
            fast = Fast(definition, self.reference)
            if _agree(fast, self.reference, [*_AWKWARD, *spelled]):
                self.fast = fast
            else:
                self.refusal = "its ids differ from the reference's on awkward text"
        except Exception as error:  # absent, or it lacks one of this tokenizer's steps
            self.refusal = str(error)[:200]

    @cached_property
    def pieces(self) -> tuple[NDArray[np.object_], Lengths]:
        """The UTF-8 bytes that each id stands for, read as Latin-1, and their number."""
        vocab = self.reference.tokenizer.get_vocab()
        pieces = [""] * (max(vocab.values()) + 1)
        byte_level = "ByteLevel" in repr(self.reference.tokenizer.pre_tokenizer)
        to_byte = {ord(character): byte for byte, character in enumerate(alphabet())}
        for token, id_ in vocab.items():
            if id_ in self.reference.added:
                pieces[id_] = token.encode().decode("latin-1")
            elif byte_level:
                pieces[id_] = token.translate(to_byte)
            elif _BYTE_TOKEN.fullmatch(token):
                pieces[id_] = chr(int(token[3:5], 16))
            else:
                pieces[id_] = token.replace("▁", " ").encode().decode("latin-1")
        return np.array(pieces, np.object_), np.array([len(piece) for piece in pieces], np.int64)


_loaded: dict[str, Loaded] = {}


def load(spec: TokenizerSpec) -> Loaded:
    """The process's copy of the tokenizer. The last few are kept."""
    if spec.hash not in _loaded:
        if len(_loaded) == 4:
            del _loaded[next(iter(_loaded))]
        _loaded[spec.hash] = Loaded(spec.json or bytes_json())
    return _loaded[spec.hash]


class Engine:
    """One task's use of a tokenizer. `names` and `warnings` say what ran, and why."""

    def __init__(self, spec: TokenizerSpec) -> None:
        self.spec = spec
        self.names: set[str] = set()
        self.warnings: list[str] = []
        self._sample = _FIRST_SAMPLE
        self._trusted = True

    @cached_property
    def loaded(self) -> Loaded:
        return load(self.spec)

    def ran(self, name: str) -> None:
        self.names.add(name if self.spec.json else "bytes")

    def has_fast(self) -> bool:
        if self.loaded.fast is None and self._trusted:
            self._fall_back(self.loaded.refusal)
        return self._trusted

    def encode(self, texts: list[str]) -> tuple[Ids, Lengths]:
        """Ids without the tokenizer's own special tokens, and each text's number of them."""
        fast = self.loaded.fast
        if texts and self.has_fast() and fast is not None:
            try:
                ids, lengths = fast.encode(texts)
            except UnicodeEncodeError:
                raise
            except ValueError:
                ids, lengths = _joined([self._encode_one(fast, text) for text in texts])
            if self._sample_agrees(fast, texts, ids, lengths):
                self.ran("fastokens")
                return ids, lengths
            self._fall_back("its ids differ from the reference's on a sample of the input")
        return _joined([self._encode_slowly(text) for text in texts])

    def _encode_one(self, fast: Fast, text: str) -> Ids:
        try:
            return fast.encode([text])[0]
        except ValueError:  # such as a byte that the vocabulary lacks
            self._warn("Using `tokenizers` for some documents, which `fastokens` cannot encode.")
            return self._encode_slowly(text)

    def _encode_slowly(self, text: str) -> Ids:
        self.ran("tokenizers")
        return self.loaded.reference.encode(text)

    def _sample_agrees(self, fast: Fast, texts: list[str], ids: Ids, lengths: Lengths) -> bool:
        """Check one short text of the result itself, and excerpts of others."""
        reference = self.loaded.reference
        size, self._sample = self._sample, _LATER_SAMPLES
        short = next((n for n in reversed(range(len(texts))) if len(texts[n]) <= 2 * size), None)
        if short is not None:
            result = ids[lengths[:short].sum() :][: lengths[short]]
            if not np.array_equal(result, reference.encode(texts[short])):
                return False
        return _agree(fast, reference, _excerpts(texts, size))

    def _fall_back(self, reason: str) -> None:
        self._trusted = False
        self._warn(
            f"Using `tokenizers`, which is much slower, because `fastokens` cannot run "
            f"{self.spec.name}: {reason}"
        )

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


def _joined(encoded: list[Ids]) -> tuple[Ids, Lengths]:
    lengths = np.array([len(ids) for ids in encoded], np.int64)
    return np.concatenate([np.empty(0, np.uint32), *encoded]), lengths


def _agree(fast: Fast, reference: Reference, texts: list[str]) -> bool:
    """A text that the fast engine refuses is no disagreement: the reference gets such texts."""
    for text in texts:
        with suppress(ValueError):
            if not np.array_equal(fast.encode([text])[0], reference.encode(text)):
                return False
    return True


def _excerpts(texts: list[str], size: int) -> list[str]:
    """The middle of the middle text, and the surroundings of a character outside ASCII."""
    middle = texts[len(texts) // 2]
    excerpts = [middle[len(middle) // 2 :][:size]]
    foreign = next((text for text in texts if not text.isascii()), "")
    if found := _NOT_ASCII.search(foreign, 0, 1 << 14):
        start = max(0, found.start() - 16)
        excerpts.append(foreign[start : start + size])
    return excerpts
