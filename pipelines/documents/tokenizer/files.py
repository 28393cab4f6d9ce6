"""Finding and reading a tokenizer's files: in a folder, in the Hub's cache, or on the Hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thdpack.packing.errors import ThdpackError

_PATTERNS = (
    "tokenizer.json",
    "tokenizer.[0-9]*.json",  # variants for certain releases of transformers
    "tokenizer_config.json",
    "config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "entity_vocab.json",
    "normalizer.json",
)
# What transformers converts if there is no tokenizer.json.
_VOCABULARY_PATTERNS = ("vocab.*", "merges.txt", "*.model", "tokenizer.model.*", "tekken.json")
_REMEDY = "Give a Hub name, a folder, a tokenizer.json, or `bytes`."


@dataclass(frozen=True, kw_only=True)
class TokenizerFiles:
    """The files of the tokenizer that the user called `name`, by their usual file names.

    `as_written` says that the user gave a tokenizer.json itself, and not a folder or a Hub name.
    """

    name: str
    paths: dict[str, Path]
    contents: dict[str, bytes]
    as_written: bool

    @property
    def hub_name(self) -> str:
        """The name if it has the form `owner/model`. transformers treats a few such specially."""
        is_hub_name = self.name.count("/") == 1 and not self.name.startswith((".", "/", "~"))
        return self.name if is_hub_name and not self.as_written else ""

    def text(self, file: str) -> str:
        try:
            return self.contents[file].decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ThdpackError(
                f"Cannot read {self.paths[file]} as text ({error}). {_REMEDY}"
            ) from error

    def json(self, file: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if the tokenizer has no such file."""
        if file not in self.contents:
            return {}
        path, text = self.paths[file], self.text(file)
        if text.startswith("version https://git-lfs"):
            raise ThdpackError(f"{path} is a Git LFS pointer. Fetch it with: git lfs pull")
        try:
            value = json.loads(text)
        except ValueError as error:
            raise ThdpackError(f"{path} is not JSON ({error}). {_REMEDY}") from error
        if not isinstance(value, dict):
            raise ThdpackError(f"{path} does not hold a JSON object. {_REMEDY}")
        return value


def is_local(name: str) -> bool:
    """Whether `name` is a path on this machine. Otherwise it is a name on the Hub."""
    if name and Path(name).expanduser().exists():
        return True
    if not name or name.startswith((".", "/", "~")) or name.endswith(".json"):
        raise ThdpackError(f"The tokenizer {name!r} does not exist. {_REMEDY}")
    return False


def local_files(name: str) -> TokenizerFiles:
    """The files in a folder, or a tokenizer.json and the files beside it."""
    path = Path(name).expanduser()
    if path.is_dir():
        return _read(name, _paths_in(path))
    paths = _matching(path.parent, _PATTERNS) | {"tokenizer.json": path}
    paths.pop("config.json", None)  # it would choose a class, which may change the file's steps
    return _read(name, paths, as_written=True)


def cached_hub_files(repository: str) -> TokenizerFiles:
    """The files that are already in the Hub's cache, which may be only some or none."""
    snapshot = _cached_snapshot(repository)
    return _read(repository, _paths_in(snapshot) if snapshot else {})


def download_hub_files(repository: str) -> TokenizerFiles:
    """Download the files that the Hub's cache lacks, from the same commit as those it has."""
    from huggingface_hub import utils

    had_bars = not utils.are_progress_bars_disabled()
    utils.disable_progress_bars()  # the files are small, and the build reports its own progress
    try:
        return _download(repository)
    except Exception as error:  # the client lets its HTTP library's errors through
        files = cached_hub_files(repository)
        has_vocabulary = "tokenizer.json" in files.paths or files.paths.keys() - {*_PATTERNS}
        if has_vocabulary and "tokenizer_config.json" in files.paths:
            return files
        cause = str(error).strip().partition("\n")[0]
        raise ThdpackError(
            f"The tokenizer {repository!r} is no local path, and the Hub did not give it "
            f"({cause}). {_REMEDY} A gated model needs: hf auth login"
        ) from error
    finally:
        if had_bars:
            utils.enable_progress_bars()


def _download(repository: str) -> TokenizerFiles:
    """Ask for the usual files by name, as transformers does: a mirror may not list a repository."""
    from huggingface_hub import hf_hub_download, snapshot_download, utils

    cached = _cached_snapshot(repository)
    commit = cached.name if cached else None
    for name in (pattern for pattern in _PATTERNS if "*" not in pattern):
        try:
            hf_hub_download(repository, name, revision=commit)
        except utils.EntryNotFoundError as error:
            if isinstance(error, utils.LocalEntryNotFoundError):  # the Hub gave no answer
                raise
    files = cached_hub_files(repository)
    config = files.json("tokenizer_config.json")
    if "tokenizer.json" in files.paths and "fast_tokenizer_files" not in config:
        return files
    patterns = [*_PATTERNS, *(() if "tokenizer.json" in files.paths else _VOCABULARY_PATTERNS)]
    folder = snapshot_download(repository, revision=commit, allow_patterns=patterns)
    return _read(repository, _paths_in(Path(folder)))


def _cached_snapshot(repository: str) -> Path | None:
    """The cache's folder for the repository's main branch, by the cache's documented layout."""
    # Not `try_to_load_from_cache`: importing it takes longer than the rest of loading a tokenizer.
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE).expanduser() / f"models--{repository.replace('/', '--')}"
    try:
        return root / "snapshots" / (root / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None


def _paths_in(folder: Path) -> dict[str, Path]:
    paths = _matching(folder, _PATTERNS)
    return paths if "tokenizer.json" in paths else paths | _matching(folder, _VOCABULARY_PATTERNS)


def _matching(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    found = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in found}


def _read(name: str, paths: dict[str, Path], *, as_written: bool = False) -> TokenizerFiles:
    try:
        contents = {file: path.read_bytes() for file, path in paths.items()}
    except OSError as error:
        raise ThdpackError(f"Cannot read the tokenizer {name!r} ({error}). {_REMEDY}") from error
    return TokenizerFiles(name=name, paths=paths, contents=contents, as_written=as_written)
