"""`thdpack verify`: check a dataset, or those of a blend, for damage."""

import click

_MOST_SHOWN = 50


@click.command("verify")
@click.argument("folder", metavar="DIR_OR_BLEND")
def command(folder: str) -> None:
    """Check a dataset's checksums and every invariant of the format.

    Reads all of it, its validation split too, or all the datasets of a blend. Each fault names its
    shard and pack, and the exit status is 1 if there is any.

    \b
    Examples:
      thdpack verify packed
      thdpack verify s3://bucket/packed
      thdpack verify blend.yaml
    """
    from thdpack.packing.blend import Blend, is_blend
    from thdpack.packing.errors import ThdpackError
    from thdpack.packing.storage import Location
    from thdpack.pipelines.reports.terminal import say
    from thdpack.pipelines.wording import plural

    blend = Blend(folder) if is_blend(folder) else None
    places = [dataset.location for dataset in blend.datasets] if blend else [Location(folder)]
    if failures := [failure for place in places if (failure := _verify(place.url))]:
        raise ThdpackError("\n".join(failures))
    if blend:
        say(f"OK: {blend.name} is sound ({plural(len(places), 'dataset')}).", "green")


def _verify(folder: str) -> str | None:
    """Print what is found in one dataset. Returns the verdict if it failed."""
    from thdpack.packing.format.verify import verify
    from thdpack.packing.storage import Location, redact
    from thdpack.pipelines.progress import Progress
    from thdpack.pipelines.reports.terminal import say
    from thdpack.pipelines.wording import plural

    with Progress(quiet=False).track("Verifying", "B") as update:
        found = verify(folder, update)
    for note in found.notes:
        say(f"Note: {note}")
    for fault in found.faults[:_MOST_SHOWN]:
        say(redact(fault), "red")
    if found.faults:
        shown = f", the first {_MOST_SHOWN} shown" if len(found.faults) > _MOST_SHOWN else ""
        return (
            f"{Location(folder)} failed verification: {plural(len(found.faults), 'fault')}{shown}. "
            "Do not train on it; copy it again or rebuild it."
        )
    checked = f"{plural(found.packs, 'pack')} in {plural(found.shards, 'shard')}"
    checked += ", the validation split included" if found.has_validation else ""
    say(f"OK: {Location(folder)} is sound ({checked}).", "green")
    return None
