"""The tables of `thdpack inspect` as plain text, shared by the terminal and the HTML page."""

from dataclasses import dataclass
from typing import Any

from thdpack.packing.planner.search import Method
from thdpack.pipelines.config.band import LengthBand
from thdpack.pipelines.reports.phrases import (
    DROP_REASONS,
    describe_extras,
    describe_gap,
    describe_sharing,
    overlong_hint,
    sharing_hint,
)
from thdpack.pipelines.reports.summary import Summary
from thdpack.pipelines.wording import byte_size, percent, plural, skipped_list

_MOST_SOURCES = 40


@dataclass(frozen=True, kw_only=True)
class TextTable:
    """A table of text cells. The first column holds names, and the others figures."""

    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def overview(summary: Summary) -> list[tuple[str, str]]:
    """The name and value of each line at the top of the report."""
    s, each = summary, summary["documents_per_pack"]
    trees, most = s["extras"]["trees"], s["document_limit"]
    limit = f" (limit {plural(most, 'slot') if trees else f'{most:,}'})" if most else ""
    rows = [
        (
            "Layout",
            f"{s['backend']}, CP size {s['cp_size']}, pack size {s['pack_size']:,}, "
            f"alignment {s['alignment']}",
        ),
        ("Readable by", _readers(s["readers"], trees)),
        ("Tokenizer", _tokenizer(s)),
        ("Packs", f"{s['packs']:,} in {plural(s['shards'], 'shard')}, {byte_size(s['bytes'])}"),
        ("Planning", _planning(s["packs"], s["planning"], trees)),
        (
            "Documents",
            f"{s['documents']:,}; in a pack {each['min']:,} to {each['max']:,}, "
            f"{each['mean']:,.1f} on average{limit}",
        ),
    ]
    if trees:
        sharing = describe_sharing(s["tokens"]["real"], s["shared_tokens"])
        targets = plural(s["tokens"]["targets"], "target")
        rows.append(("Trees", f"{sharing}; {targets}, counted for each document"))
    if extras := describe_extras(s["extras"]):
        rows.append(("Extras", extras))
    if s["balance"]:
        rows.append(("Slowest rank", _balance(s["balance"])))
    if s["validation"]:
        rows.append(("Validation", "a dataset of its own, in the folder validation"))
    return [*rows, ("Fingerprint", s["fingerprint"])]


def position_uses(summary: Summary) -> list[tuple[str, int]]:
    """How many positions are targets, other tokens and padding. They add up to all positions.

    In a tree one position may be the target of many documents, so its tokens are not divided.
    """
    tokens = summary["tokens"]
    real = [
        ("Targets", tokens["targets"]),
        ("Other real tokens", tokens["real"] - tokens["targets"]),
    ]
    return [
        *([("Real tokens", tokens["real"])] if summary["extras"]["trees"] else real),
        ("Alignment padding", tokens["alignment_padding"]),
        ("Tail padding", tokens["tail_padding"]),
    ]


def length_shares(summary: Summary) -> list[tuple[float, float]]:
    """For each range of lengths, its share of the documents and of their tokens."""
    documents, tokens = summary["documents"], summary["tokens"]["real"] + summary["shared_tokens"]
    return [(r["documents"] / documents, r["tokens"] / tokens) for r in summary["lengths"]]


def length_table(summary: Summary) -> TextTable:
    """The documents and tokens in each range of lengths. A tilde marks an estimate."""
    about = "" if summary["lengths_are_exact"] else "~"
    rows: list[tuple[str, ...]] = [
        (
            f"{r['min']:,}" + (f" to {r['max']:,}" if r["max"] > r["min"] else ""),
            f"{r['documents']:,}",
            percent(of_documents),
            f"{about}{r['tokens']:,}",
            about + percent(of_tokens),
        )
        for r, (of_documents, of_tokens) in zip(
            summary["lengths"], length_shares(summary), strict=True
        )
    ]
    return TextTable(header=("Length", "Documents", "Share", "Tokens", "Share"), rows=rows)


def ledger_table(ledger: dict[str, Any]) -> TextTable:
    counts = [("Read", ledger["read"]), ("Kept", ledger["kept"])]
    optional = [
        ("Kept, split into pieces", ledger["split"]),
        ("Truncated (tokens lost)", ledger["truncated"]),
        *((_dropped(reason), count) for reason, count in ledger["dropped"].items()),
        ("Further copies", ledger["repeated"]),
    ]
    counts += [(name, count) for name, count in optional if any(count.values())]
    rows: list[tuple[str, ...]] = [
        (name, f"{count['documents']:,}", f"{count['tokens']:,}") for name, count in counts
    ]
    return TextTable(header=("Ledger", "Documents", "Tokens"), rows=rows)


def remark_lines(summary: Summary) -> list[tuple[str, str]]:
    """The label and sentence of each note, each risky ignored field, and the skipped files."""
    shown = summary["notes"] + [field for field in summary["ignored"] if field["warning"]]
    shown.sort(key=lambda finding: not finding["warning"])
    lines = [("Warning" if each["warning"] else "Note", each["message"]) for each in shown]
    hints = overlong_hint(summary["ledger"]), sharing_hint(summary["shareable"])
    lines += [("Hint", hint) for hint in hints if hint]
    if summary["skipped"]:
        lines.append(("Skipped", skipped_list(summary["skipped"], most=20)))
    return lines


def ignored_table(summary: Summary) -> TextTable:
    rows: list[tuple[str, ...]] = [
        (field["name"], f"{field['count']:,}", field["example"]) for field in summary["ignored"]
    ]
    return TextTable(header=("Ignored field", "Count", "First at"), rows=rows)


def listed_sources(summary: Summary) -> tuple[list[dict[str, Any]], str]:
    """The sources to show, and a sentence on the others if there are too many."""
    sources = summary["sources"]
    more = len(sources) - _MOST_SOURCES
    return sources[:_MOST_SOURCES], f"And {more:,} more; --json has all." if more > 0 else ""


def mixture_table(sources: list[dict[str, Any]]) -> TextTable:
    rows: list[tuple[str, ...]] = [
        (
            source["name"],
            f"{source['tokens']:,}",
            "-" if source["share_asked"] is None else percent(source["share_asked"]),
            percent(source["share_reached"]),
            f"{source['repeats']:.2f}",
        )
        for source in sources
    ]
    return TextTable(header=("Source", "Tokens", "Asked", "Reached", "Repeats"), rows=rows)


def describe_source(source: dict[str, Any]) -> str:
    parts = [source["description"] or source["kind"]]
    if source["files"]:
        parts.append(plural(source["files"], "file"))
    if band := LengthBand(*map(source["settings"].get, ("min_length", "max_length"))):
        parts.append(f"documents of {band}")
    parts.append(f"overlong documents: {source['overlong']}")
    if source["repacked_from"]:
        parts.append(f"repacked from {source['repacked_from'][:12]}")
    return "; ".join(parts)


def _dropped(reason: str) -> str:
    if reason == "held_out":
        return "Held out for validation"
    why = f" ({DROP_REASONS[reason]})" if reason in DROP_REASONS else ""
    return f"Dropped: {reason.replace('_', ' ')}{why}"


def _readers(readers: dict[str, list[int] | str], trees: bool) -> str:
    obstacle = "trees must be flattened" if trees else "too many documents"
    anywhere = " and ".join(name for name, sizes in readers.items() if sizes == "any")
    others = (
        f"{name} at CP size {', '.join(map(str, sizes))}" if sizes else f"{obstacle} for {name}"
        for name, sizes in readers.items()
        if sizes != "any"
    )
    return "; ".join([f"{anywhere} at any CP size", *others])


def _tokenizer(summary: Summary) -> str:
    tokenizer = summary["tokenizer"]
    ids = f"{summary['vocab_size']:,} ids as {summary['token_type']}, pad id {summary['pad_id']}"
    if not tokenizer:
        return f"none; {ids}"
    engines = [engine for engine in tokenizer["engines"] if engine != tokenizer["name"]]
    ran = f" (run by {' and '.join(engines)})" if engines else ""
    return f"{tokenizer['name']}{ran}; {ids}"


def _planning(packs: int, planning: dict[str, Any], trees: bool) -> str:
    gap = describe_gap(packs, planning["lower_bound"], planning["partitions"], trees=trees)
    methods = "; ".join(planning["methods"])
    for method in Method:  # a manifest has older names for some
        methods = methods.replace(method, method.name.lower().replace("_", " "))
    return f"{gap} ({methods})"


def _balance(balance: dict[str, float]) -> str:
    return (
        f"{balance['modelled_slowest_rank_factor']:.3f} times the mean, or "
        f"{balance['modelled_with_window']:.3f} with a window of {balance['window']} steps "
        f"(modelled: {balance['ranks']} ranks, {balance['global_batch']} packs a step)"
    )
