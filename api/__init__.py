"""Pack documents once, offline, into THD shards for context-parallel training."""

__version__ = "0.1.0"
