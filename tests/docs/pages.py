"""Reading the manual's pages: their blocks of code, links and headings."""

import re
from dataclasses import dataclass
from pathlib import Path

from loadtest.harness.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(
    r"(?P<not_run>^<!-- not run: \S[^\n]* -->\n+)?^```(?P<language>\w*)\n(?P<code>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Example:
    language: str
    code: str
    line: int


def examples_of(page: Path) -> list[Example]:
    """The blocks that are to be run."""
    text = page.read_text()
    examples = []
    for block in _BLOCK.finditer(text):
        if block["language"] in ("sh", "python") and not block["not_run"]:
            line = text.count("\n", 0, block.start()) + 1
            examples.append(Example(block["language"], block["code"], line))
    return examples


def promised_output(page: Path) -> list[str]:
    return re.findall(r"^<!-- prints: (.+) -->$", page.read_text(), re.MULTILINE)


def relative_links(page: Path) -> list[str]:
    prose = re.sub(r"`[^`\n]*`", "", _prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", _prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def _prose(page: Path) -> str:
    return _BLOCK.sub("", page.read_text())
