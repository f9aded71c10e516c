import pytest

from loadtest.harness.processes import ROOT
from tests.docs.pages import PAGES, anchors, examples_of, relative_links

WITHOUT_EXAMPLES = {
    "architecture.md",
    "compatibility.md",
    "status.md",
    "vllm.md",  # its example needs vLLM
}
FIRST_SCREEN_LINES = 30


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_opens_with_an_example_that_runs(page):
    if page.name not in WITHOUT_EXAMPLES:
        assert any(example.line <= FIRST_SCREEN_LINES for example in examples_of(page))


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_every_link_leads_somewhere(page):
    broken = []
    for link in relative_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    listed = set(relative_links(readme))
    assert [page.name for page in pages if f"docs/{page.name}" not in listed] == []
