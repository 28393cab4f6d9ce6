"""Extras: the columns that format version 2 adds, for trees, weights, groups and kept fields."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields
from typing import Any

from numpy.typing import NDArray

from thdpack.packing.pack import Pack
from thdpack.packing.tree import Trees

WEIGHT = "weight"
GROUP = "group"
DOCUMENT_FIELD = "document."  # and then the field's name
TOKEN_FIELD = "token."

_TREE_COLUMNS = {
    field.name: "bool" if field.name == "document_mask" else "int32" for field in fields(Trees)
}


@dataclass(frozen=True, kw_only=True)
class Extras:
    """Which of them a dataset has. It is false if there are none, as in version 1."""

    trees: bool = False
    weights: bool = False
    groups: bool = False
    document_fields: tuple[str, ...] = ()
    token_fields: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return any(astuple(self))

    @property
    def format_version(self) -> int:
        """The oldest version that can hold them."""
        return 2 if self else 1

    @property
    def values(self) -> list[str]:
        """The names of the columns of weights and kept fields."""
        return [name for name, kind in self.columns().items() if kind == "float32"]

    def columns(self) -> dict[str, str]:
        """Each column's name and the type of its values, in a shard's order."""
        return {
            **(_TREE_COLUMNS if self.trees else {}),
            **({WEIGHT: "float32"} if self.weights else {}),
            **({GROUP: "int32"} if self.groups else {}),
            **{DOCUMENT_FIELD + name: "float32" for name in self.document_fields},
            **{TOKEN_FIELD + name: "float32" for name in self.token_fields},
        }


NO_EXTRAS = Extras()


def extra_columns(pack: Pack) -> dict[str, NDArray[Any]]:
    """A pack's extras, by their columns' names."""
    columns = {
        **{name: getattr(pack.trees, name, None) for name in _TREE_COLUMNS},
        WEIGHT: pack.weights,
        GROUP: pack.groups,
        **{DOCUMENT_FIELD + name: values for name, values in pack.document_fields.items()},
        **{TOKEN_FIELD + name: values for name, values in pack.token_fields.items()},
    }
    return {name: values for name, values in columns.items() if values is not None}


def pack_attributes(columns: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    """The reverse of `extra_columns`: keyword arguments for a `Pack`."""
    trees = {name: columns[name] for name in _TREE_COLUMNS if name in columns}
    return {
        "trees": Trees(**trees) if trees else None,
        "weights": columns.get(WEIGHT),
        "groups": columns.get(GROUP),
        "document_fields": with_prefix(DOCUMENT_FIELD, columns),
        "token_fields": with_prefix(TOKEN_FIELD, columns),
    }


def with_prefix(prefix: str, columns: Mapping[str, Any]) -> dict[str, Any]:
    """The columns of one kind of kept field, by the fields' names."""
    return {n.removeprefix(prefix): values for n, values in columns.items() if n.startswith(prefix)}
