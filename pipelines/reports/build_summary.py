"""The summary that `thdpack build` prints when it ends."""

from collections.abc import Iterator
from dataclasses import asdict

from thdpack.packing.dataset import Dataset
from thdpack.packing.errors import printable
from thdpack.packing.format.ledger import Count
from thdpack.packing.format.manifest import total_ledger
from thdpack.pipelines.driver.commit import REJECTS
from thdpack.pipelines.remark_text import brief_note, field_list, ignored_of, notes_of
from thdpack.pipelines.reports.phrases import (
    DROP_REASONS,
    describe_extras,
    describe_gap,
    describe_sharing,
    overlong_hint,
    sharing_hint,
)
from thdpack.pipelines.wording import percent, plural, skipped_list


def build_summary(dataset: Dataset, seconds: float) -> str:
    return "\n".join(map(printable, _lines(dataset, seconds)))


def _lines(dataset: Dataset, seconds: float) -> Iterator[str]:
    manifest, layout, totals = dataset.manifest, dataset.layout, dataset.manifest.totals
    ledger = total_ledger(manifest.sources)
    positions, planning = totals.packs * layout.pack_size, manifest.planning
    yield (
        f"{dataset.location}: {plural(totals.packs, 'pack')} of {layout.pack_size:,} "
        f"for {layout.backend} at CP size {layout.cp_size} (alignment {layout.alignment}), "
        f"in {seconds:.1f} s"
    )
    yield (
        f"  Tokens     {totals.real:,} real ({percent(totals.real, positions)} of positions), "
        f"{plural(totals.targets, 'target')}"
    )
    gap = describe_gap(
        totals.packs, planning.lower_bound, planning.partitions, trees=manifest.extras.trees
    )
    yield (
        f"  Padding    {percent(totals.alignment_padding, positions)} for alignment, "
        f"{percent(totals.tail_padding, positions)} in tails; {gap}"
    )
    if totals.shared:
        yield f"  Trees      {describe_sharing(totals.real, totals.shared)}"
    elif manifest.settings.get("share_prefixes"):
        yield "  Trees      none: too few documents begin alike, so all are stored whole"
    if extras := describe_extras(asdict(manifest.extras)):
        yield f"  Extras     {extras}"
    counts = {"read": ledger.read, "kept": ledger.kept, "split": ledger.split}
    counts |= {"truncated": ledger.truncated, "repeats": ledger.repeated}
    yield "  Documents  " + ", ".join(f"{n.documents:,} {what}" for what, n in counts.items() if n)
    for reason, count in ledger.dropped.items():
        if reason == "held_out":
            yield f"  Held out   {_held_out(dataset, count)}"
        else:
            why = f"{reason}: {DROP_REASONS[reason]}" if reason in DROP_REASONS else reason
            yield f"  Dropped    {_size(count)} ({why})"
    for note in notes_of(manifest.sources):
        yield f"  {'Warning' if note.warning else 'Note':<10} {brief_note(note.name, note.count)}"
    hints = overlong_hint(asdict(ledger)), sharing_hint(manifest.description.shareable)
    yield from (f"  Hint       {hint}" for hint in hints if hint)
    if ignored := ignored_of(manifest.sources):
        yield f"  Ignored    {field_list(ignored)}"
    if skipped := manifest.description.skipped:
        yield f"  Skipped    {skipped_list(skipped)}"
    if (dataset.location / REJECTS).exists():
        yield f"  Rejects    listed in {dataset.location / REJECTS}"
    if tokenizer := manifest.tokenizer:
        engines = " and ".join(each for each in tokenizer.engines if each != tokenizer.name)
        yield f"  Tokenizer  {tokenizer.name}" + (f", run by {engines}" if engines else "")


def _held_out(dataset: Dataset, count: Count) -> str:
    """What was held out and, since --overlong applies to it afterwards, what is left of that."""
    split = dataset.validation()
    if split is None:
        return f"{_size(count)}, of which none was kept"
    kept = total_ledger(split.manifest.sources).kept
    left = "" if kept == count else f"; kept {_size(kept)}"
    return f"{_size(count)}{left} in {split.location}"


def _size(count: Count) -> str:
    return f"{plural(count.documents, 'document')}, {plural(count.tokens, 'token')}"
