"""The commands that build and examine datasets. They only parse and print."""
