"""The manifest, `manifest.json`: what a dataset holds and how it was made.

A build writes it last, so a folder without one is not a dataset. The dataclasses here mirror its
JSON, and their field names are the stored keys.
"""

import contextlib
import json
import os
import re
import stat
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

import msgspec
import xxhash

from thdpack.packing.errors import ThdpackError
from thdpack.packing.format.checksums import StoredFile
from thdpack.packing.format.extras import NO_EXTRAS, Extras
from thdpack.packing.format.ledger import Ledger
from thdpack.packing.format.totals import Totals
from thdpack.packing.layout import Layout
from thdpack.packing.storage import Location

FORMAT_VERSION = 2  # the newest; a dataset has the oldest that can hold it
MANIFEST = "manifest.json"
SHARDS = "shards"  # the folder of the shard files
VALIDATION = "validation"  # the folder of the validation split, itself a dataset
WORK = ".thdpack-work"  # the folder of a build that is running or was interrupted
RUN_RECORD = "thdpack-run.json"  # in a training run's folder, which is no dataset
_INDEX_NAME = re.compile(r"index-[0-9a-f]{12}\.npy")

# The fingerprint leaves out paths and names, so that the same data has the same one anywhere.
_NOT_FINGERPRINTED = {"fingerprint", "build_key", "name", "description", "engines", "files"}
_NESTED = {dict, list}


@dataclass(frozen=True, kw_only=True)
class ShardFile(StoredFile):
    """A shard, as the manifest lists it."""

    packs: int


@dataclass(frozen=True, kw_only=True)
class TokenizerRecord:
    """The tokenizer that made the ids."""

    name: str
    hash: str
    eos_id: int | None
    engines: list[str]
    stored: StoredFile | None  # its tokenizer.json; None for `bytes`


@dataclass(frozen=True, kw_only=True)
class Remark:
    """How often a note or an ignored field was met in a source, and where it was met first."""

    count: int
    unit: str  # "line", or "row" for a file format that has no lines
    first: int  # from 1


@dataclass(frozen=True, kw_only=True)
class SourceFile:
    """One file of a source. It lists the source's remarks that were first met in this file."""

    name: str
    bytes: int
    rows: int
    stamp: str = ""  # changes whenever its content may have changed
    ignored: dict[str, Remark] = field(default_factory=dict)  # by the field's path
    notes: dict[str, Remark] = field(default_factory=dict)  # by the note's code


@dataclass(frozen=True, kw_only=True)
class Source:
    """One input of the build: how it was read, and what became of its documents."""

    name: str
    kind: str  # text, tokens, chat or pairs
    description: str
    overlong: str
    ledger: Ledger
    settings: dict[str, Any] = field(default_factory=dict)
    template_hash: str | None = None
    # With `int`, a stored 2 stays 2. As 2.0 it would have another fingerprint.
    share: int | float | None = None  # of the real tokens, as a mixture asked for
    repeats: int | float = 1.0  # how often each document is taken, on average
    repacked_from: str | None = None  # the fingerprint of the dataset that it was read from
    files: list[SourceFile] = field(default_factory=list)


def hash_template(text: str) -> str:
    """A source's `template_hash`, from its chat template followed by any template for tools."""
    return xxhash.xxh3_128_hexdigest(text.encode(errors="replace"))


def total_ledger(sources: list[Source]) -> Ledger:
    return sum((source.ledger for source in sources), Ledger())


@dataclass(frozen=True, kw_only=True)
class Planning:
    """How the packs were planned."""

    partitions: int
    lower_bound: int  # on packs; the sum of the partitions' bounds
    methods: list[str]


@dataclass(frozen=True, kw_only=True)
class BuildDescription:
    """What reports and later builds need to know about this one. The fingerprint leaves it out."""

    sources: list[dict[str, str]] = field(default_factory=list)  # each one's options, as text
    validation: float = 0.0  # the fraction held out, which may have come from a packed source
    skipped: dict[str, str] = field(default_factory=dict)  # by folders and patterns, and why
    token_histogram: list[int] = field(default_factory=list)  # the tokens of each length's bin
    shareable: float = 0.0  # an estimate of the share of tokens that --share-prefixes would save


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The whole of `manifest.json`."""

    format_version: int = 1
    fingerprint: str = ""  # `to_json` works it out
    layout: Layout
    extras: Extras = NO_EXTRAS
    token_type: str
    vocab_size: int  # every id is below it
    pad_id: int
    tokenizer: TokenizerRecord | None
    settings: dict[str, Any]
    totals: Totals
    planning: Planning
    sources: list[Source]
    index: StoredFile
    shards: list[ShardFile]
    validation: str | None = None  # the fingerprint of the dataset in the folder VALIDATION
    build_key: str = ""  # of the command and its inputs, to tell that a build is up to date
    description: BuildDescription = field(default_factory=BuildDescription)

    @property
    def stored_files(self) -> list[StoredFile]:
        tokenizer = [self.tokenizer.stored] if self.tokenizer and self.tokenizer.stored else []
        return [*self.shards, self.index, *tokenizer]

    def to_json(self) -> bytes:
        content = asdict(self)
        content["layout"]["alignment"] = self.layout.alignment
        if self.format_version == 1:
            del content["extras"], content["totals"]["shared"]
        for file in (file for source in content["sources"] for file in source["files"]):
            for key in ("ignored", "notes"):
                if not file[key]:
                    del file[key]
        content["fingerprint"] = _fingerprint(content)
        return json.dumps(content, indent=1).encode() + b"\n"


def _fingerprint(content: dict[str, Any]) -> str:
    """A hash that identifies a dataset. It covers the shards through their checksums."""
    text = json.dumps(_fingerprinted(content), sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_128_hexdigest(text.encode())


def _fingerprinted(value: Any) -> Any:
    if isinstance(value, list):
        return [_fingerprinted(v) if type(v) in _NESTED else v for v in value]
    return {
        key: _fingerprinted(v) if type(v) in _NESTED else v
        for key, v in value.items()
        if key not in _NOT_FINGERPRINTED
    }


def _parse_quickly(data: bytes) -> Manifest | None:
    """The manifest, if msgspec arrives at its fingerprint. A blend may open hundreds.

    The fingerprint is of `json`'s text. msgspec's differs in exponents and characters beyond ASCII.
    """
    with contextlib.suppress(ValueError, msgspec.MsgspecError, OverflowError, RecursionError):
        content = msgspec.json.decode(data)
        manifest = msgspec.convert(content, Manifest)
        text = msgspec.json.encode(_fingerprinted(content), order="sorted")
        is_known = 1 <= content.get("format_version", 0) <= FORMAT_VERSION
        if is_known and xxhash.xxh3_128_hexdigest(text) == manifest.fingerprint:
            return manifest
    return None


def parse_manifest(data: bytes, where: object) -> Manifest:
    """Parse and check a manifest, ignoring unknown keys. `where` names it in errors."""
    if manifest := _parse_quickly(data):
        return manifest
    try:
        content = json.loads(data)
        version = content.get("format_version") if isinstance(content, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError("it has no format_version")
        if version <= FORMAT_VERSION:
            manifest = msgspec.convert(content, Manifest)
            if manifest.fingerprint != _fingerprint(content):
                raise ValueError("it was edited or damaged, since its fingerprint does not match")
            return manifest
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ThdpackError(
            f"{where} is not a valid thdpack manifest: {error}. "
            "Copy the dataset again, or rebuild it."
        ) from None
    raise ThdpackError(
        f"{where} has format version {version}, and this release reads up to version "
        f"{FORMAT_VERSION}. Upgrade thdpack."
    )


def holds_dataset(folder: Location, names: Collection[str]) -> bool:
    """Whether a folder with these entries is a dataset, even a damaged or an unfinished one.

    Other programs also write a `manifest.json` beside `shards/`, so those names are not enough.
    """
    if WORK in names:
        return True
    if SHARDS not in names:
        return False
    if any(map(_INDEX_NAME.fullmatch, names)):
        return True
    manifest = folder / MANIFEST
    if MANIFEST not in names or (manifest.is_local and not os.path.isfile(manifest.path)):
        return False
    data = manifest.read()
    return all(key in data for key in (b'"format_version"', b'"pack_size"'))


def read_manifest(folder: Location) -> Manifest:
    """Read a dataset's manifest, or say why the folder is not a dataset."""
    try:
        location = folder / MANIFEST
        if location.is_local and not stat.S_ISREG(os.stat(location.path).st_mode):
            raise ThdpackError(f"{location} is not a regular file. Copy the dataset again.")
        return parse_manifest(location.read(), location)
    except NotADirectoryError:
        fault = "is a file. Give the folder that `thdpack build --out` wrote."
    except FileNotFoundError:
        names = set(folder.names())
        if {WORK, SHARDS} & names:
            fault = (
                f"holds an unfinished build: it has no {MANIFEST}. "
                "Run the same `thdpack build` command again to finish it."
            )
        elif RUN_RECORD in names:
            fault = (
                "is a training run's folder, not a dataset. Give the dataset that it trained on. "
                "To see a step's documents, give this folder to `thdpack show` with --step N."
            )
        elif folder.exists():
            fault = f"is not a dataset: it has no {MANIFEST}. Make one with `thdpack build`."
        else:
            fault = "does not exist. Give the folder that `thdpack build --out` wrote."
    raise ThdpackError(f"{folder} {fault}")
