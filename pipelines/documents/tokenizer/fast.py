"""The `fastokens` library, with a stand-in for the one common step that it lacks.

Llama 2 and Mistral use a Metaspace step that replaces spaces and puts one before a text's first
word. That equals a Replace normalizer, given texts that already start with the space.
"""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thdpack.pipelines.documents.tokenizer.reference import Ids, Reference

Lengths = NDArray[np.int64]


class Fast:
    """Raises ImportError if the library is absent, and ValueError for what it cannot do."""

    def __init__(self, definition: str, reference: Reference) -> None:
        import fastokens

        self._needs_no_space: tuple[str, ...] = ("",)
        if repr(reference.tokenizer.pre_tokenizer).startswith("Metaspace"):
            definition = self._without_metaspace(json.loads(definition))
        self._tokenizer = fastokens.Tokenizer.from_json_str(definition)

    def _without_metaspace(self, definition: dict[str, Any]) -> str:
        step, added = definition["pre_tokenizer"], definition["added_tokens"]
        space = step["replacement"]
        touches_spaces = any(
            token["single_word"] or (token["normalized"] and {" ", space} & set(token["content"]))
            for token in added
        )
        plain = step.get("prepend_scheme") in ("first", "never") and step.get("split") is False
        if plain and not touches_spaces and not definition.get("normalizer"):
            replace = {"type": "Replace", "pattern": {"String": " "}, "content": space}
            definition |= {"normalizer": replace, "pre_tokenizer": None}
            if step["prepend_scheme"] == "first":
                self._needs_no_space = (" ", space, *(token["content"] for token in added))
        return json.dumps(definition)

    def encode(self, texts: list[str]) -> tuple[Ids, Lengths]:
        ready = self._needs_no_space
        ids, offsets = self._tokenizer.encode_batch_flat(
            [text if not text or text.startswith(ready) else " " + text for text in texts]
        )
        bounds = np.frombuffer(offsets, np.int64)
        return np.frombuffer(ids, np.uint32), bounds[1:] - bounds[:-1]
