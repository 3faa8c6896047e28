"""The manual against the product: links, files, flags and names."""

import inspect
import re
import tomllib
from functools import cache
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

import fullpipe
from fullpipe.cli import app
from fullpipe.unsupported import REFUSALS

ROOT = Path(__file__).parents[1]
PAGES = sorted(page for pattern in ("*.md", "docs/*.md", "examples/*.md") for page in ROOT.glob(pattern))
FLAGS = {
    name: {flag for option in command.params for flag in (*option.opts, *option.secondary_opts) if flag[0] == "-"}
    for name, command in typer.main.get_command(app).commands.items()
}
PAGES_OF = {
    "check": ["check", "training"],
    "export": ["checkpoints"],
    "generate": ["serving"],
    "plan": ["planner"],
    "serve": ["serving"],
    "simulate": ["simulate"],
    "train": ["training"],
}
FLAG = r"(?<![\w-])--[a-z][\w-]*"


@cache
def tokens(page):
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def code(page):
    """Inline code, and the blocks that are not Python."""
    return [t.content for t in tokens(page) if t.type in ("code_inline", "fence") and t.info != "python"]


def links(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in tokens(page))
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    titles = (tokens(page)[i + 1].content for i, token in enumerate(tokens(page)) if token.type == "heading_open")
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def unknown_words(text):
    """The commands and flags in a text's `fullpipe` lines that do not exist."""
    unknown = []
    for name, rest in re.findall(r"(?<![\w/.-])fullpipe +([a-z]+)([^\n|#;]*)", text.replace("\\\n", " ")):
        flags = set(re.findall(FLAG, rest)) - {"--help"}
        unknown += [f"{name} {flag}" for flag in sorted(flags - FLAGS[name])] if name in FLAGS else [name]
    return unknown


def doc(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def test_every_relative_link_and_anchor_resolves():
    broken = []
    for page in PAGES:
        for link in links(page):
            file, _, anchor = link.partition("#")
            target = (page.parent / file).resolve() if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_no_page_has_two_headings_with_one_anchor():
    assert [page.name for page in PAGES if len(set(anchors(page))) < len(anchors(page))] == []


def test_the_manual_quotes_no_target():
    assert [page.name for page in PAGES if re.search(r"\bgoals?\b", page.read_text(encoding="utf-8"), re.I)] == []


def test_every_page_and_example_is_listed():
    for index, files in (("README.md", "docs/*.md"), ("examples/README.md", "examples/*.py")):
        listed = {(ROOT / index).parent / link for link in links(ROOT / index)}
        assert set(ROOT.glob(files)) - listed == set()


def test_every_command_line_uses_flags_that_exist():
    scripts = [ROOT / "Makefile", ROOT / "examples/train.slurm", ROOT / "examples/custom_schedule.py"]
    texts = {page: "\n".join(code(page)) for page in PAGES} | {script: script.read_text() for script in scripts}
    assert {file.name: words for file, text in texts.items() if (words := unknown_words(text))} == {}


def test_a_wrong_command_line_is_noticed():
    text = "torchrun --nnodes 2 -m fullpipe train --pp 2 \\\n --stages=2  # --comment\nfullpipe fly"
    assert unknown_words(text) == ["train --stages", "fly"]


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_on_its_commands_pages(command):
    named = set(re.findall(FLAG, "\n".join(map(doc, PAGES_OF[command]))))
    assert {flag for flag in FLAGS[command] if not flag.startswith("--no-")} - named == set()


def test_the_tables_of_flags_list_none_that_is_gone():
    for name in {name for names in PAGES_OF.values() for name in names}:
        known = set().union(*(FLAGS[command] for command, names in PAGES_OF.items() if name in names))
        listed = re.findall(FLAG, "\n".join(re.findall(r"^\|([^|]*)\|", doc(name), re.MULTILINE)))
        assert set(listed) - known == set(), name


def test_the_page_on_pipeline_has_all_its_arguments_and_members():
    members = [name for name in dir(fullpipe.Pipeline) if not name.startswith("_")]
    named = set(re.findall(r"`(\w+)[`(]", doc("pipeline")))
    assert {*inspect.signature(fullpipe.Pipeline).parameters, *members} - named == set()


def test_the_page_of_unsupported_combinations_has_every_refused_pair():
    rows = re.findall(r"^\| (.+) \| (.+) \|$", doc("unsupported").replace("`", ""), re.MULTILINE)[2:]
    assert {(feature, other) for feature, others in rows for other in others.split(", ")} == set(REFUSALS)


def test_the_manual_and_the_examples_import_no_submodule():
    files = [*PAGES, *ROOT.glob("examples/*.py")]
    assert [file.name for file in files if re.search(r"(from|import) fullpipe\.", file.read_text())] == []


def test_the_files_that_the_pages_name_exist():
    paths = {text for page in PAGES for text in code(page) if re.fullmatch(r"(\w+/)+\w+\.py", text)}
    assert paths
    assert {path for path in paths if not ((ROOT / path).exists() or (ROOT / "src/fullpipe" / path).exists())} == set()


def test_the_table_of_folders_follows_the_import_layers():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layers = [name for layer in reversed(contracts[0]["layers"]) for name in layer.split(" | ")]
    cells = "".join(re.findall(r"^\| (`[^|]*)\|", doc("architecture"), re.MULTILINE))
    assert re.findall(r"`(\w+)/`", cells) == [name for name in layers if (ROOT / "src/fullpipe" / name).is_dir()]
