"""Where a model's first values come from: a pretrained model, or transformers' random ones."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from thdpack.packing.errors import ThdpackError

# Fills the parameters and buffers of the given modules, children before parents.
InitFn = Callable[[list[torch.nn.Module]], None]


def has_weights(source: str) -> bool:
    """Whether `--model` has weights. A Hub name is taken to; a folder may hold only a config."""
    path = Path(source)
    patterns = ("*.safetensors*", "pytorch_model*.bin*")
    return not path.exists() or any(any(path.glob(pattern)) for pattern in patterns)


def random_init(model: Any, seed: int, *, resuming: bool = False) -> InitFn:
    """Initialize with transformers' own random distribution for each module.

    With `resuming`, a checkpoint is loaded next. Only what it lacks, such as RoPE's buffers, must
    then get a value here.
    """
    torch.manual_seed(seed)
    restored = set(model.state_dict()) if resuming else set()
    paths = {module: path for path, module in model.named_modules()}
    # A vision tower is a model within the model, with distributions of its own. The innermost wins.
    models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    owners = {module: owner for owner in models for module in owner.modules()}

    def init(modules: list[torch.nn.Module]) -> None:
        for module in modules:
            owners[module]._init_weights(module)
        for module in modules:
            for name, tensor in own_tensors(module):
                if f"{paths[module]}.{name}".lstrip(".") not in restored and tensor.isnan().any():
                    raise ThdpackError(
                        f"transformers does not initialize {type(module).__name__}.{name}. "
                        "Give --model a folder with weights."
                    )

    return init


def pretrained_init(
    model: Any, source: str, dtype: torch.dtype, dequantizer: Any = None, config: Any = None
) -> InitFn:
    """Initialize by copying from the pretrained model at `source`, which this loads at once.

    `config` replaces the stored configuration, from which buffers such as RoPE's are computed.
    """
    try:
        stored, report = type(model).from_pretrained(
            source,
            config=copy.deepcopy(config),
            dtype=dtype if dtype == torch.float32 else "auto",
            output_loading_info=True,
            **{"quantization_config": dequantizer} if dequantizer else {},
        )
    except Exception as error:  # each file format has its own
        raise ThdpackError(f"The weights of --model {source} cannot be read: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise ThdpackError(
            f"--model {source} lacks {len(missing)} of the weights that its config.json "
            f"describes, such as {missing[0]}. Give a whole model, or only its config.json."
        )
    paths = {module: path for path, module in model.named_modules()}

    def init(modules: list[torch.nn.Module]) -> None:
        for module in modules:
            for name, tensor in own_tensors(module):
                tensor.copy_(getattr(stored.get_submodule(paths[module]), name))

    return init


def own_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(recurse=False)
    yield from module.named_buffers(recurse=False)
