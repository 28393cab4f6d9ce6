# The data sections of a NeMo Automodel recipe. The model, optimizer and the rest stay as they are.
dataset:
  _target_: thdpack.train.adapters.automodel.PackedDataset
  path: packed
  backend: te
  cp_size: 2  # the recipe's distributed.cp_size

packed_sequence:
  packed_sequence_size: 4096  # the dataset's pack size
  prepacked: true

dataloader:
  collate_fn: nemo_automodel.components.datasets.utils.packed_sequence_thd_collater
  shuffle: true
