"""Checks the examples, command lines and links in the Markdown files.

A code block is executed if the line before it is `<!-- test: run -->`. Its commands must exit with status 0,
or with status N after `<!-- test: run, exit N -->`. The blocks of one page share a working directory.
"""

import re
import shlex
from pathlib import Path

import pytest
import typer

from caabench.cli import app

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CODE_BLOCK = re.compile(
    r"^(?P<marker><!-- test: run(?:, exit (?P<status>\d+))? -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)
COMMAND_LINE = re.compile(r"(?:^\s*|run: |-m |xargs )caabench ([^|>\n]+)", re.MULTILINE)


def read_page(page):
    return page.read_text(encoding="utf-8")


def get_page_name(page):
    return page.name


def find_executable_blocks(page):
    return [block for block in CODE_BLOCK.finditer(read_page(page)) if block["marker"]]


def find_commands(code):
    """Return the arguments of each caabench command in shell code or a GitHub Actions workflow."""
    joined_lines = re.sub(r"\\\n|\n +(?=--)", " ", code)
    return [shlex.split(line, comments=True) for line in COMMAND_LINE.findall(joined_lines)]


def find_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", CODE_BLOCK.sub("", read_page(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def parse_command(arguments):
    """Raise a usage error for an unknown command or option, or a missing value. Open no files."""
    group = typer.main.get_command(app)
    command = group if arguments[0].startswith("-") else group.commands[arguments[0]]
    context = command.context_class(command)
    command.make_parser(context).parse_args(arguments if command is group else arguments[1:])


@pytest.mark.parametrize("page", [page for page in PAGES if find_executable_blocks(page)], ids=get_page_name)
def test_marked_examples_run(page, cli):
    namespace = {}
    for block in find_executable_blocks(page):
        if block["language"] == "python":
            exec(compile(block["code"], page.name, "exec"), namespace)
            continue
        commands = find_commands(block["code"])
        assert commands, block["code"]
        for arguments in commands:
            result = cli(*arguments)
            assert result.status == int(block["status"] or 0), (arguments, result.out, result.err)


def test_every_tutorial_command_is_marked():
    tutorial = ROOT / "docs" / "tutorial.md"
    blocks = [block for block in CODE_BLOCK.finditer(read_page(tutorial)) if find_commands(block["code"])]
    assert blocks
    assert [block["code"] for block in blocks if not block["marker"]] == []


def test_python_api_has_a_marked_example():
    assert find_executable_blocks(ROOT / "docs" / "python-api.md")


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_command_lines_use_known_options(page):
    text = read_page(page)
    snippets = [block["code"] for block in CODE_BLOCK.finditer(text) if block["language"] in ("sh", "yaml")]
    snippets += re.findall(r"`(caabench [^`]+)`", CODE_BLOCK.sub("", text))
    for snippet in snippets:
        for arguments in find_commands(snippet):
            parse_command(arguments)


def test_unknown_option_on_a_continuation_line_is_detected():
    (arguments,) = find_commands("torchrun -m caabench evaluate \\\n    --modle demo  # comment\n")
    with pytest.raises(typer.TyperException, match="--modle"):
        parse_command(arguments)


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", CODE_BLOCK.sub("", read_page(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            broken_links.append(link)
    assert broken_links == []
