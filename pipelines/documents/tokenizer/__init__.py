"""Tokenizers: finding their files, reading them as transformers does, and running them."""
