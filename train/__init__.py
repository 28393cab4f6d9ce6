"""Shards to gradients. Importing this package does not import torch."""
