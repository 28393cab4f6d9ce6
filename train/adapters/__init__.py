"""Feed other trainers from a packed dataset. Each module here is public, and names its trainer."""

from thdpack.packing.errors import require

require("torch", "pip install 'thdpack[train]'")
