"""The manual's commands work, and its links lead somewhere.

`bash` blocks are run, page by page, beside the demo's files. `sh` blocks need a GPU, a cluster or
data of one's own, so only their flags are checked. A block headed `# NAME.yaml` is a file.
"""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

import thdpack
from thdpack.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "data/README.md", *sorted(ROOT.glob("docs/*.md"))]
WHOLE_PROGRAMS = ("data/README.md", "docs/api.md")  # other pages' Python is excerpts of examples/
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    subprocess.run([sys.executable, ROOT / "examples/make_sample.py", folder], check=True)
    layout = dict(pack_size=2048, backend="te", cp_size=2)
    thdpack.build(folder / "text.jsonl", out=folder / "packed", tokenizer="bytes", **layout)
    return folder


@each_page
def test_commands_run(page, demo, tmp_path, monkeypatch, cli):
    shutil.copytree(demo, tmp_path / "demo")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    for language, block in blocks(page):
        if name := re.match(r"# (\S+\.yaml)\n", block):
            Path(name[1]).write_text(block)
        elif language == "python" and str(page.relative_to(ROOT)) in WHOLE_PROGRAMS:
            exec(block, {})
        for program, *arguments in commands(block) if language == "bash" else []:
            if program.startswith("scripts/"):  # they install; this file's last test has the demo
                assert (ROOT / program).exists()
            elif arguments[0] in ("train", "doctor"):
                subprocess.run([sys.executable, "-m", program, *arguments], check=True)
            else:
                result = cli(*arguments)
                assert (program, result.exit_code) == ("thdpack", 0), result.output


@each_page
def test_other_commands_use_real_flags(page):
    others = (
        words for language, block in blocks(page) if language == "sh" for words in commands(block)
    )
    for words in others:
        words = (
            ["thdpack", "train", *words[words.index(name) + 1 :]]
            if (name := "thdpack.train") in words
            else words
        )
        if "thdpack" in words[:-1]:
            name, *arguments = words[words.index("thdpack") + 1 :]
            command = main.get_command(click.Context(main), name)
            flags = {flag for parameter in command.params for flag in parameter.opts}
            assert {word.partition("=")[0] for word in arguments if word[:2] == "--"} <= flags


@each_page
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_demo(tmp_path):
    """Its own lines, less those that install."""
    script = (ROOT / "scripts/demo").read_text()
    script = re.sub(r"(?m)^(cd |scripts/setup|export PATH).*\n", "", script)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = f'export PATH="{Path(sys.executable).parent}:$PATH"\n{script}'
    result = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", result.stderr)]
    assert losses[-1] < losses[0] - 0.5
