"""The Python blocks of each page run in order, in one namespace and an empty folder."""

import re
from pathlib import Path

import pytest

from docs import api_page

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if BLOCK.search(page.read_text())
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, request):
    if page.name == "rllib.md":
        request.getfixturevalue("local_ray")
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec"), namespace)


def test_the_api_page_is_current():
    assert api_page.PAGE.read_text() == api_page.page(), "docs/api.md is stale: run `make api`"
