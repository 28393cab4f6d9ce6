"""A dataset's README.md. Its front matter lets `datasets` and the Hub find the shards."""

import re
from collections.abc import Iterator

from thdpack.packing.errors import printable
from thdpack.packing.format.extras import DOCUMENT_FIELD, TOKEN_FIELD
from thdpack.packing.format.manifest import VALIDATION, Manifest
from thdpack.pipelines.wording import percent, plural

_MOST_SOURCES = 40

_CARD = """\
---
tags:
- thdpack
- packed
configs:
- config_name: default
  data_files:
  - split: train
    path: shards/*.arrow
{validation}---

# Packed documents

{packs} of {layout.pack_size:,} tokens in THD layout, written by thdpack.

| | |
|---|---|
| Packed for | `{layout.backend}` at CP size {layout.cp_size}, alignment {layout.alignment} |
| Tokenizer | {tokenizer} |
| Documents | {totals.documents:,} |
| Real tokens | {totals.real:,} ({full} of all positions) |
| Targets | {totals.targets:,} |

| Source | Kind | Documents' tokens | Share |
|---|---|---:|---:|
{sources}

## Reading it

```python
from datasets import load_dataset

packs = load_dataset("PATH_OR_HUB_NAME", split="train")
```

Each record is one pack. `thdpack inspect`, `show`, `verify` and `train` take this folder as it is.

| Column | Meaning |
|---|---|
| `input_ids` | Documents, each followed by its padding |
| `loss_mask` | True where the token is a target. Not shifted |
| `cu_seqlens` | Running sum of the documents' real lengths, from 0 |
| `cu_seqlens_padded` | Where each document starts in the pack, then the pack size |
| `source`, `row`, `copy`, `piece`, `cut_target` | Where each document came from |
{extras}
{boundaries}
Find documents and padding by these boundaries, never by token values.
"""

_DOCUMENTS = """\
Document `i` starts at `cu_seqlens_padded[i]` and has `cu_seqlens[i + 1] - cu_seqlens[i]` tokens."""

_TREES = """\
Documents that begin alike are stored once as far as they agree, so `cu_seqlens` and
`cu_seqlens_padded` bound whole trees. A token may attend only to its own segment and that
segment's ancestors. For a trainer that cannot do that, flatten the trees with `thdpack build`."""


def dataset_card(manifest: Manifest) -> str:
    totals = manifest.totals
    sources = [
        f"| {_code(source.name)} | {_code(source.kind)} | {source.ledger.stored_tokens:,} "
        f"| {percent(source.ledger.stored_tokens, totals.real + totals.shared)} |"
        for source in manifest.sources[:_MOST_SOURCES]
    ]
    if (more := len(manifest.sources) - _MOST_SOURCES) > 0:
        sources.append(f"| and {more:,} more | | | |")
    validation = f"  - split: validation\n    path: {VALIDATION}/shards/*.arrow\n"
    return _CARD.format(
        validation=validation if manifest.validation else "",
        packs=plural(totals.packs, "pack"),
        layout=manifest.layout,
        totals=totals,
        full=percent(totals.real, totals.packs * manifest.layout.pack_size),
        tokenizer=_code(manifest.tokenizer.name) if manifest.tokenizer else "None",
        sources="\n".join(sources),
        extras="".join(f"| {columns} | {meaning} |\n" for columns, meaning in _extras(manifest)),
        boundaries=_TREES if manifest.extras.trees else _DOCUMENTS,
    )


def _extras(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """The columns of format version 2 that the dataset has, and their meanings."""
    extras = manifest.extras
    if extras.trees:
        yield "`segment_ends`, `segment_parent`", "The trees' unbranched runs; -1 marks a root"
        yield "`leaf`, `length`", "Each document's last segment, and its length"
        yield "`document_mask`", "The documents' own loss masks, end to end"
    if extras.weights:
        yield "`weight`", "The weight of each token of the documents, end to end"
    if extras.groups:
        yield "`group`", "Each document's group, such as a preference pair, or -1"
    for name in extras.document_fields:
        yield _code(DOCUMENT_FIELD + name), "A number for each document"
    for name in extras.token_fields:
        yield _code(TOKEN_FIELD + name), "A number for each token of the documents, end to end"


def _code(text: str) -> str:
    """A code span for a table's cell, from which no text can break out."""
    text = printable(text).replace("|", r"\x7c")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"{fence}{text}{fence}"
