"""Where a tokenizer's files are: in a folder, in the Hub's cache, or on the Hub."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from thdpack.packing.errors import ThdpackError

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_NAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    TOOL_TEMPLATE,
)
_REMEDY = "Give a Hub name, a folder, a tokenizer.json, or `bytes`."

Files = dict[str, Path]


def find_files(name: str) -> Files:
    """The files that the tokenizer has, by their usual names."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return _files_in(path)
    if path.is_file():
        return _files_in(path.parent) | {"tokenizer.json": path}
    if not name or name.startswith((".", "/", "~")) or name.endswith(".json"):
        raise ThdpackError(f"The tokenizer {name!r} does not exist. {_REMEDY}")
    files, unknown = _cached_files(name)
    return _download(name, files) if unknown else files


def read_text(files: Files, name: str) -> str | None:
    if name not in files:
        return None
    try:
        return files[name].read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ThdpackError(f"Cannot read {files[name]} as text ({error}). {_REMEDY}") from error


def read_json(files: Files, name: str) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    text = read_text(files, name)
    if text is None:
        return {}
    if text.startswith("version https://git-lfs"):
        raise ThdpackError(f"{files[name]} is a Git LFS pointer. Fetch it with: git lfs pull")
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ThdpackError(f"{files[name]} is not JSON ({error}). {_REMEDY}") from error
    if not isinstance(value, dict):
        raise ThdpackError(f"{files[name]} does not hold a JSON object. {_REMEDY}")
    return value


def _files_in(folder: Path) -> Files:
    return {name: folder / name for name in _NAMES if (folder / name).is_file()}


def _cached_files(repository: str) -> tuple[Files, bool]:
    """What the Hub's cache holds, and whether it is silent about any file.

    This reads the cache's folders directly, because importing the Hub's client takes longer
    than all the rest of loading.
    """
    user_cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("HF_HOME", f"{user_cache}/huggingface")
    cache = Path(os.environ.get("HF_HUB_CACHE", f"{home}/hub")).expanduser()
    root = cache / f"models--{repository.replace('/', '--')}"
    try:
        commit = (root / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return {}, True
    files = _files_in(root / "snapshots" / commit)
    absent = set(_files_in(root / ".no_exist" / commit))
    with suppress(OSError, ValueError, KeyError, TypeError):
        listing = json.loads((root / "trees" / f"{commit}.json").read_bytes())
        absent = set(_NAMES).difference(listing["files"])
    return files, absent.union(files) != set(_NAMES)


def _download(repository: str, cached: Files) -> Files:
    from huggingface_hub import snapshot_download

    try:
        return _files_in(Path(snapshot_download(repository, allow_patterns=list(_NAMES))))
    except Exception as error:  # the client lets its HTTP library's errors through
        if "tokenizer.json" in cached and "tokenizer_config.json" in cached:
            return cached
        cause = str(error).strip().partition("\n")[0]
        raise ThdpackError(
            f"The tokenizer {repository!r} is no local path, and the Hub did not give it "
            f"({cause}). {_REMEDY} A gated model needs: hf auth login"
        ) from error
