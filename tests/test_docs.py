"""The docs' links lead somewhere, and their list of flags is the parsers'."""

import argparse
import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from finback.cli.dispatch import build_parser
from finback.planner.options import OPTIONS

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "tests/data/README.md"]


@cache
def tokens(page):
    return MarkdownIt().parse(page.read_text("utf-8"))


def anchors(page):
    """The page's headings, as GitHub spells them in a link."""
    parsed = tokens(page)
    headings = [parsed[at + 1] for at, each in enumerate(parsed) if each.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", each.content.lower()).replace(" ", "-") for each in headings]


def links(page):
    """Each link into the repository, as a path and an anchor."""
    for child in (child for token in tokens(page) for child in token.children or ()):
        url = urlsplit(child.attrs.get("href") or child.attrs.get("src") or "")
        if not url.scheme and (url.path or url.fragment):
            yield (page.parent / unquote(url.path or page.name)).resolve(), url.fragment


def test_every_link_names_a_file_and_one_of_its_headings():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchors(path).count(anchor) != 1)
    ]
    assert broken == []


def test_the_readme_links_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {path for path, _ in links(ROOT / "README.md")}


def test_the_pages_that_the_source_names_exist():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("benchmarks/*.py"), *ROOT.glob("deploy/**/*")]
    texts = [path.read_text("utf-8") for path in files if path.is_file()]
    named = {name for text in texts for name in re.findall(r"docs/[\w-]+\.md", text)}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def other_flags():
    """Each command's actions, but for the flags for loading, which tests/cli compares."""
    (commands,) = build_parser()._subparsers._group_actions
    for command, parser in commands.choices.items():
        loads = "--ctx" in parser._option_string_actions
        for action in parser._actions:
            shared = action.dest in ("help", "model_flag") or (loads and action.dest in OPTIONS)
            if action.option_strings and action.help != argparse.SUPPRESS and not shared:
                yield command, action


def test_the_list_of_flags_has_each_commands_spellings_and_defaults():
    page = (ROOT / "docs/usage.md").read_text("utf-8")
    section = page.split("## Other flags")[1].split("\n## ")[0]
    listed = {}
    for flags, commands, default in re.findall(r"(?m)^\| (`-.*?) \|(.*?)\|.*\|(.*)\|$", section):
        for command in re.findall(r"`(\w+)`", commands):
            listed[command, *re.findall(r"`(-[\w-]+)", flags)] = default.strip().split(",")[0]

    actions = {(command, *action.option_strings): action for command, action in other_flags()}
    assert listed.keys() == actions.keys()
    for key, action in actions.items():
        if action.default:
            (default,) = action.default if isinstance(action.default, list) else [action.default]
            assert listed[key] == (default if isinstance(default, str) else f"{default:g}"), key
