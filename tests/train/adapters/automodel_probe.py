"""Read a recipe's data as NeMo Automodel does, beside its own packing of the same documents.

Importing it patches transformers and sets the start method of processes, so it gets its own.
Usage: python automodel_probe.py RECIPE DOCUMENTS.json OUT
"""

import json
import sys
from pathlib import Path

import torch
from nemo_automodel.components.config.loader import load_yaml_config
from nemo_automodel.components.datasets.llm.packed_sequence import pack_dataset
from nemo_automodel.components.datasets.utils import packed_sequence_thd_collater
from nemo_automodel.components.distributed.thd_utils import process_input_for_thd
from nemo_automodel.recipes._typed_config import RecipeConfig

recipe, documents, out = sys.argv[1:]
config = RecipeConfig(load_yaml_config(recipe)).dataloader
loaders = [config.build(dp_rank=rank, dp_world_size=2, cp_size=2) for rank in range(2)]
rows = [{"input_ids": d, "labels": [*d[1:], -100]} for d in json.loads(Path(documents).read_text())]
own = pack_dataset(rows, split="train", packed_sequence_size=4096, padding_idx=0, cp_size=2)
ours = packed_sequence_thd_collater(list(loaders[0].dataset))
results = {
    "emits_thd": config.emits_thd,
    "ranks": [list(loader) for loader in loaders],
    "ours": ours,
    "own": packed_sequence_thd_collater(list(own)),
    "thd": process_input_for_thd(ours),
}
torch.save(results, out)
