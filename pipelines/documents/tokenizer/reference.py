"""The `tokenizers` library, whose ids are the right ones, held to bounded memory.

It needs over a hundred bytes for each character that it is given, so a long text is encoded in
stretches. A stretch starts at the end of a word, at a place shown to be a boundary between tokens,
and is encoded behind some of the preceding text, whose tokens are then dropped.
"""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from thdpack.packing.errors import ThdpackError

Ids = NDArray[np.uint32]

STRETCH = 1 << 18
_CONTEXT = 256
_WORD_END = re.compile(r"(?<=\w)\W")


class Reference:
    """Encodes without the post-processor's special tokens."""

    def __init__(self, definition: str) -> None:
        try:
            self.tokenizer = Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing narrower
            raise ThdpackError(
                f"The `tokenizers` library cannot read this tokenizer ({error}). "
                "Download it again, or run: pip install --upgrade 'tokenizers<1'"
            ) from error
        self.added = self.tokenizer.get_added_tokens_decoder()
        self._greedy = [
            id_
            for id_, token in self.added.items()
            if (token.lstrip or token.rstrip) and token.content.strip()
        ]
        self.frame = self._frame()
        self.tokenizer.post_processor = None  # some trim offsets

    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after every text."""
        encoding = self.tokenizer.encode(next(iter(self.added.values())).content)
        own = [place for place, text in enumerate(encoding.sequence_ids) if text is not None]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    def encode(self, text: str) -> Ids:
        return np.concatenate(
            [
                np.array(self._ids(text[start:stop])[skip:], np.uint32)
                for start, stop, skip in self._stretches(text)
            ]
        )

    def encode_with_offsets(self, text: str) -> tuple[Ids, NDArray[np.int64]]:
        """Ids, and each token's first character and the one after its last: int64[tokens, 2]."""
        ids, offsets = [], []
        for start, stop, skip in self._stretches(text):
            encoding = self.tokenizer.encode(text[start:stop], add_special_tokens=False)
            ids.append(np.array(encoding.ids[skip:], np.uint32))
            offsets.append(np.array(encoding.offsets[skip:], np.int64).reshape(-1, 2) + start)
        all_ids, all_offsets = np.concatenate(ids), np.concatenate(offsets)
        for place in np.flatnonzero(np.isin(all_ids, self._greedy)):
            start, stop = all_offsets[place]  # without the blanks that the token swallowed
            token = text[start:stop]
            all_offsets[place] = stop - len(token.lstrip()), start + len(token.rstrip())
        return all_ids, all_offsets

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _stretches(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Each stretch's start and stop, context included, and its context's number of tokens."""
        start = skip = 0
        for goal in range(STRETCH, len(text) - STRETCH // 2, STRETCH):
            for word_end in islice(_WORD_END.finditer(text, goal, goal + STRETCH // 2), 32):
                cut = word_end.start()
                before = self._ids(text[cut - _CONTEXT : cut])
                if self._ids(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
                    yield start, cut, skip
                    start, skip = cut - _CONTEXT, len(before)
                    break
        yield start, len(text), skip
