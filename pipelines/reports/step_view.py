"""What `thdpack show --step` prints: the packs of one training step, and their documents."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from thdpack.packing.dataset import Dataset
from thdpack.packing.pack import row_and_document
from thdpack.packing.schedule import Schedule
from thdpack.pipelines.reports.document_text import Captions
from thdpack.pipelines.reports.pack_view import print_pack
from thdpack.pipelines.reports.source_lines import Lines, find_lines
from thdpack.pipelines.reports.terminal import say
from thdpack.pipelines.wording import plural


@dataclass(frozen=True, kw_only=True)
class _Share:
    """One dataset's packs in a step."""

    name: str
    dataset: Dataset
    packs: list[int]  # sorted, so that each shard is opened once


class StepView:
    """A step of a schedule. It counts from 1, as the metrics do."""

    def __init__(
        self, schedule: Schedule, step: int, warn: Callable[[str], None], *, lines: bool | None
    ) -> None:
        self._blend, self._step, self._stage = schedule.blend, step, schedule.stage(step - 1) + 1
        datasets, packs = schedule.packs(step - 1)
        self._shares = [
            _Share(
                name=self._blend.names[number],
                dataset=self._blend.datasets[number],
                packs=sorted(packs[datasets == number].tolist()),
            )
            for number in sorted(set(datasets.tolist()))
        ]
        self._lines: dict[Dataset, Lines] = {}
        if lines is not False:
            wanted = {share.dataset: share.packs for share in self._shares}
            self._lines = find_lines(wanted, warn, asked=bool(lines))

    def print(self, *, ids: bool, brief: bool, cp_size: Callable[[Dataset], int | None]) -> None:
        stage = "" if self._blend.is_dataset else f", in stage {self._stage}"
        count = plural(sum(len(share.packs) for share in self._shares), "pack")
        say(f"Step {self._step} of {self._blend.name}{stage}: {count}", "bold")
        for share in self._shares:
            say(f"  {share.name}: {', '.join(map(str, share.packs))}")
        for share in self._shares:
            dataset, size = share.dataset, cp_size(share.dataset)
            captions = Captions(dataset.manifest, self._lines.get(dataset))
            for pack in share.packs:
                say("")
                if not self._blend.is_dataset:
                    say(f"Dataset {share.name}", "bold")
                print_pack(dataset, pack, ids=ids, brief=brief, cp_size=size, captions=captions)

    def to_json(self) -> str:
        content = {
            "step": self._step,
            "stage": self._stage,
            "packs": {share.name: share.packs for share in self._shares},
            "documents": [*itertools.chain.from_iterable(map(self._documents, self._shares))],
        }
        return json.dumps(content, indent=2)

    def _documents(self, share: _Share) -> Iterator[dict[str, Any]]:
        manifest, lines = share.dataset.manifest, self._lines.get(share.dataset, {})
        captions = Captions(manifest)
        for pack in share.packs:
            for document in share.dataset[pack].documents():
                source, (row, _) = (
                    document.origin["source"],
                    row_and_document(document.origin["row"]),
                )
                file, row = captions.locate(int(source), int(row))
                yield {
                    "dataset": share.name,
                    "pack": pack,
                    "source": manifest.sources[source].name,
                    "file": file,
                    "row": row + 1,
                    "line": lines.get((file, row)),
                    "tokens": len(document.input_ids),
                    "targets": int(document.loss_mask.sum()),
                }
