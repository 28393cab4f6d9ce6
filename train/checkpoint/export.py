"""Write the final model in a form that transformers' `from_pretrained` opens.

The weights are gathered a layer at a time, and rank 0 writes a file as soon as it has enough for
one. `save_pretrained` would need the whole model in memory, and a second copy of its experts.
"""

import copy
import itertools
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, Replicate
from transformers.core_model_loading import revert_weight_conversion

from thdpack.packing.errors import ThdpackError
from thdpack.train.checkpoint.run_folder import RunFolder
from thdpack.train.distributed.mesh import barrier
from thdpack.train.model.companions import Companions
from thdpack.train.model.support import layers_of, model_class

Weights = dict[str, torch.Tensor]

FILE_BYTES = 5 * 10**9  # the most in one file of weights, unless a single tensor is larger


def export_model(
    folder: RunFolder,
    model: Any,
    companions: Companions | None,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Have rank 0 write the model in `dtype`, with its companions. Every rank must call this."""
    with torch.device("meta"):
        plain = model_class(model.config)._from_config(
            copy.deepcopy(model.config), dtype=dtype, attn_implementation="eager"
        )
    weights = _gather_weights(model, plain, dtype)
    if dist.get_rank() == 0:
        if companions is not None:
            weights = itertools.chain(weights, _unloaded_weights(companions.folder, plain))
        try:
            folder.clear_partial()
            _write_settings(folder.staged_model, plain, companions)
            _write_weights(folder.staged_model, weights, plain.num_parameters())
            folder.commit_model()
        except (OSError, SafetensorError) as error:
            raise ThdpackError(
                f"The model could not be written to {folder.path} ({error}). The last checkpoint "
                "is intact: fix that, then pass --resume."
            ) from error
    else:
        for _ in weights:  # each gather needs all ranks
            pass
    barrier(device)


def _gather_weights(
    model: Any, plain: Any, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    """On rank 0, the whole tensors on the CPU, with the names and shapes of the model's own files.

    `plain` is the same model without weights. Tensors may be sharded in any way, or not at all.
    """
    state, dtypes = model.state_dict(), _parameter_dtypes(plain, dtype)
    for names in _names_by_layer(plain):
        layer: Weights = {}
        for name in names:
            tensor = state[name].to(dtypes.get(name, state[name].dtype))
            if isinstance(tensor, DTensor):
                tensor = _whole(tensor)
            if dist.get_rank() == 0:
                layer[name] = tensor.detach().cpu()
        if layer:
            layer = revert_weight_conversion(plain, layer)  # fused experts are split, for one
            yield from layer.items()


def _unloaded_weights(source: Path, plain: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The source's tensors that transformers skips, such as those for multi-token prediction.

    Quantized ones are left out, since the exported configuration no longer describes them.
    """
    config, own = source / "config.json", list(plain.state_dict())
    if not config.is_file() or b'"quantization_config"' in config.read_bytes():
        return
    patterns = map(re.compile, plain._keys_to_ignore_on_load_unexpected or ())
    skipped = [pattern for pattern in patterns if not any(map(pattern.search, own))]
    single = source / "model.safetensors"
    files = [single] if single.exists() else sorted(source.glob("model*-of-*.safetensors"))
    for file in files if skipped else ():
        with safe_open(file, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118 (it is no dict)
                if any(pattern.search(name) for pattern in skipped):
                    yield name, stored.get_tensor(name)


def _whole(tensor: DTensor) -> torch.Tensor:
    """Gather along one mesh dimension at a time. For several at once, torch logs a warning."""
    placements = list(tensor.placements)
    for dimension in range(len(placements)):
        placements[dimension] = Replicate()
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local()


def _parameter_dtypes(plain: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """`dtype` for each parameter, or float32 where transformers keeps that, as in some routers."""
    kept = [pattern.replace("*", ".*") for pattern in plain._keep_in_fp32_modules_strict or ()]
    return {
        name: torch.float32
        if parameter.dtype == torch.float32 or any(re.search(pattern, name) for pattern in kept)
        else dtype
        for name, parameter in plain.named_parameters(remove_duplicate=False)
    }


def _names_by_layer(plain: Any) -> list[list[str]]:
    """The names of the tensors to save, with those of each layer together."""
    layers = set(layers_of(plain))
    prefixes = [f"{path}." for path, module in plain.named_modules() if module in layers]
    left_out = {*plain.all_tied_weights_keys, *(plain._keys_to_ignore_on_save or ())}
    names = (name for name in plain.state_dict() if name not in left_out)
    groups = itertools.groupby(names, lambda name: next(filter(name.startswith, prefixes), None))
    return [list(group) for _, group in groups]


def _write_settings(path: Path, plain: Any, companions: Companions | None) -> None:
    """Write config.json and generation_config.json, then copy the companions over them."""
    plain.config.architectures = [type(plain).__name__]
    plain.config.save_pretrained(path)
    if plain.can_generate():
        plain.generation_config.save_pretrained(path)
    if companions is not None:
        for file in companions.files:
            target = path / file.relative_to(companions.folder)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)


def _write_weights(
    path: Path, weights: Iterable[tuple[str, torch.Tensor]], parameters: int
) -> None:
    """Write model.safetensors, or several numbered files and their index."""
    contents: list[list[str]] = []
    waiting: Weights = {}
    waiting_bytes = total_bytes = 0

    def write_waiting() -> None:
        file = path / f"part-{len(contents)}"
        save_file(waiting, file, metadata={"format": "pt"})
        shutil.copymode(path / "config.json", file)  # safetensors lets only the owner read it
        contents.append(list(waiting))
        waiting.clear()

    for name, tensor in weights:
        if waiting and waiting_bytes + tensor.nbytes > FILE_BYTES:
            write_waiting()
            waiting_bytes = 0
        waiting[name] = tensor.contiguous()
        waiting_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    write_waiting()
    if len(contents) == 1:
        (path / "part-0").rename(path / "model.safetensors")
        return
    files: dict[str, str] = {}
    for number, names in enumerate(contents):
        file_name = f"model-{number + 1:05d}-of-{len(contents):05d}.safetensors"
        (path / f"part-{number}").rename(path / file_name)
        files |= dict.fromkeys(names, file_name)
    sizes = {"total_parameters": parameters, "total_size": total_bytes}
    index = json.dumps({"metadata": sizes, "weight_map": files}, indent=2, sort_keys=True)
    (path / "model.safetensors.index.json").write_text(f"{index}\n")
