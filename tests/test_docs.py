"""The examples in the documentation must run."""

import re
from pathlib import Path

import pytest

import qnorm_cuda

ROOT = Path(__file__).parent.parent
TESTED_APART = ("results.md",)  # by results/test_script.py
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text() and page.name not in TESTED_APART
]


@pytest.mark.filterwarnings("ignore:ps_.*rising")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_the_reference_opens_with_every_public_name():
    index = (ROOT / "docs/reference.md").read_text().partition("\n## ")[0]
    assert [name for name in qnorm_cuda.__all__ if f"`{name}`" not in index] == []


def test_the_readme_links_every_page():
    text = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in text] == []
