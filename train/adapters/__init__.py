"""Feed other trainers from a packed dataset. Each module here is public, and names its trainer."""
