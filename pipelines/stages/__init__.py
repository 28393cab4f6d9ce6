"""The stages of a build. Each file holds the function that drives a stage and the task it runs.

    discover -> tokenize -> choose -> mix -> shuffle -> plan -> write

`discover` calls `detect`. `tokenize` calls `read` and `encode` for files, and `unpack` for packed
datasets. `choose` has work only with a length band or --deduplicate, and calls `deduplicate`.
"""
