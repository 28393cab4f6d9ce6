"""The one exception for a user's mistake, and the import of optional libraries."""

import importlib
from types import ModuleType


class ThdpackError(ValueError):
    """Something that the user can mend. The message says what was seen and what to do."""


def require(module: str, install_command: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ThdpackError(
            f"This needs {module}, which could not be imported ({error}). "
            f"Install it with: {install_command}"
        ) from error
