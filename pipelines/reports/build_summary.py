"""The few lines that end a build."""

from collections.abc import Iterator

from thdpack.packing.dataset import Dataset
from thdpack.packing.ledger import Ledger
from thdpack.packing.printable import printable
from thdpack.pipelines.build.destination import REJECTS


def build_summary(dataset: Dataset, seconds: float) -> str:
    return "\n".join(map(printable, _lines(dataset, seconds)))


def _lines(dataset: Dataset, seconds: float) -> Iterator[str]:
    manifest, layout, totals = dataset.manifest, dataset.layout, dataset.manifest.totals
    ledger = sum((source.ledger for source in manifest.sources), Ledger())
    rows, bound = totals.packs * layout.pack_size, manifest.planning.lower_bound
    yield (
        f"{dataset.location}: {totals.packs:,} packs of {layout.pack_size:,} for {layout.backend} "
        f"at CP size {layout.cp_size} (alignment {layout.alignment}), in {seconds:.1f} s"
    )
    yield (
        f"  Tokens     {totals.real:,} real ({totals.real / rows:.2%} of rows), "
        f"{totals.targets:,} targets"
    )
    yield (
        f"  Padding    {totals.alignment_padding / rows:.2%} for alignment, "
        f"{totals.tail_padding / rows:.2%} in tails; "
        f"{totals.packs - bound:,} packs over the lower bound of {bound:,}"
    )
    counts = {"read": ledger.read, "kept": ledger.kept, "split": ledger.split}
    counts |= {"truncated": ledger.truncated, "repeats": ledger.repeated}
    yield "  Documents  " + ", ".join(f"{n.documents:,} {what}" for what, n in counts.items() if n)
    for reason, count in ledger.dropped.items():
        what = "Held out  " if reason == "held_out" else "Dropped   "
        why = f"in {dataset.location / 'validation'}" if reason == "held_out" else f"({reason})"
        yield f"  {what} {count.documents:,} documents, {count.tokens:,} tokens {why}"
    for note, documents in ledger.notes.items():
        yield f"  Noted      {documents:,} documents ({note})"
    if (dataset.location / REJECTS).exists():
        yield f"  Rejects    listed in {dataset.location / REJECTS}"
    if manifest.tokenizer:
        engines = " and ".join(manifest.tokenizer.engines)
        yield f"  Tokenizer  {manifest.tokenizer.name}" + (f", run by {engines}" if engines else "")
