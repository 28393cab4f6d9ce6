"""The account of one row: which of its keys are ignored, and what else a user should be told."""

from collections.abc import Container, Iterable
from functools import lru_cache
from typing import Any

from thdpack.pipelines.documents.fields import DetectedFormat, plain_name
from thdpack.pipelines.documents.messages import spellings
from thdpack.pipelines.documents.messages.template_source import scan
from thdpack.pipelines.documents.messages.values import Message, is_blank


class Account:
    """Collects the remarks on a row while it is read. Each is kept once.

    A key that is passed on to the chat template counts as used if `template` reads it.
    `flag_keys` are the keys that hold loss flags, and `template_flags` those that it reads too.
    `speakers` has the path and the value of each speaker's `name`. Some templates write only a
    tool's, so it takes a rendering to tell whether these are used.
    """

    def __init__(self, row_format: DetectedFormat) -> None:
        self.template = scan(row_format.template, row_format.tool_template)
        self.flag_keys, self.template_flags = _flag_keys(
            row_format.loss_field, row_format.ignored_keys, self.template.message_keys
        )
        self.loss_field = row_format.loss_field
        self.ignored: list[str] = []
        self.notes: list[str] = []
        self.speakers: list[tuple[str, str]] = []

    def note(self, code: str) -> None:
        if code not in self.notes:
            self.notes.append(code)

    def ignore(self, path: str) -> None:
        self.ignored.append(path)

    def ignore_keys(self, path: str, rest: dict[str, Any], used: Container[str] = ()) -> None:
        """Name the filled keys that are left of the object at `path`."""
        for key, value in rest.items():
            if key not in used and not is_blank(value):
                self.ignored.append(f"{path}.{key}")

    def pass_on(self, path: str, passed: dict[str, Any], used: Container[str] = ()) -> None:
        """Name those keys of a tool call or of settings that the template's source never has."""
        for key, value in passed.items():
            if key not in used and not self.template.has(key) and not is_blank(value):
                self.ignored.append(f"{path}.{key}")

    def pass_on_message(
        self, path: str, role: str, rest: Message, used: Iterable[str] = ()
    ) -> None:
        """Name those keys of a message that the template does not look up in any message."""
        read = self.template.message_keys
        self.ignore_keys(path, rest, read.union(used) if used else read)
        if "name" in read and role in ("system", "user", "assistant") and rest.get("name"):
            self.speakers.append((f"{path}.name", str(rest["name"])))

    def ignored_once(self) -> list[str]:
        return list(dict.fromkeys(self.ignored)) if self.ignored else self.ignored


@lru_cache(maxsize=8)
def _flag_keys(
    named: str | None, ignored: tuple[str, ...], read: frozenset[str]
) -> tuple[frozenset[str], list[str]]:
    own = (named, plain_name(named)) if named else ()
    keys = frozenset((*spellings.FLAGS, *spellings.INVERTED_FLAGS, *own)).difference(ignored)
    return keys, sorted(keys & read)
