"""Write FOLDER/text.jsonl and FOLDER/chat.jsonl, two small samples: make_sample.py FOLDER

The text is the docstrings of this Python's standard library. The conversations are sums.
"""

import importlib
import inspect
import json
import random
import sys
from pathlib import Path

MODULES = "argparse collections datetime decimal difflib functools heapq json logging os pathlib "
MODULES += "pickle random re shutil statistics subprocess tarfile textwrap threading typing zipfile"


def docstrings():
    for module in map(importlib.import_module, MODULES.split()):
        for item in (module, *vars(module).values()):
            if inspect.getmodule(item) is module and (text := inspect.getdoc(item)):
                yield {"text": text}


def conversations(count=500):
    rng = random.Random(0)
    for _ in range(count):
        messages = []
        for _ in range(rng.randint(1, 4)):
            terms = [rng.randint(1, 99) for _ in range(rng.randint(2, 6))]
            question = f"What is {' + '.join(map(str, terms))}?"
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": f"It is {sum(terms)}."})
        yield {"messages": messages}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (("text.jsonl", docstrings()), ("chat.jsonl", conversations())):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
