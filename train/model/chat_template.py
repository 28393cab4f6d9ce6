"""Whether the final model will be prompted as its conversations were rendered.

It is saved with the chat template of `--model`, and a dataset records only a hash of its own. This
module does not import torch.
"""

from collections.abc import Iterable

from thdpack.packing.dataset import Dataset
from thdpack.packing.format.manifest import hash_template
from thdpack.train.model.companions import Companions


def template_warning(companions: Companions, datasets: Iterable[Dataset]) -> str | None:
    """A warning if some source's conversations went through another template than the model's."""
    rendered = [(d, s) for d in datasets for s in d.manifest.sources if s.template_hash]
    if not rendered or not companions.has_tokenizer:
        return None
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(companions.folder, trust_remote_code=False)
    except Exception:  # every tokenizer class fails in its own way, and there is nothing to compare
        return None
    templates = tokenizer.chat_template
    named = templates if isinstance(templates, dict) else {"default": templates}
    default, for_tools = named.get("default") or "", named.get("tool_use") or ""
    own = {hash_template(text) for text in (default + for_tools, default, for_tools)}
    for dataset, source in rendered:
        if source.template_hash not in own:
            saved = "that of --model" if default else "none"
            return (
                f"{source.name} in {dataset.location} went through a chat template that --model "
                f"does not have, and the final model gets {saved}. To prompt it as it was trained, "
                "save the build's template as chat_template.jinja in --out when the run has ended."
            )
    return None
