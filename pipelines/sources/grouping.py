"""Group a file's own blocks (row groups, record batches) into parts."""

from collections.abc import Iterable

from thdpack.pipelines.rows import InputFile, Part


def group_blocks(file: InputFile, blocks: Iterable[tuple[int, int]], part_bytes: int) -> list[Part]:
    """Join blocks, each a position and a size, into parts of at most `part_bytes` or one block."""
    parts = []
    start = held = 0
    for position, size in blocks:
        if held and held + size > part_bytes:
            parts.append(Part(file=file, size=held, start=start, stop=position))
            start, held = position, 0
        held += max(size, 0)
    return [*parts, Part(file=file, size=held, start=start)]
