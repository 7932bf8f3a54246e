"""The `python` blocks of each page run in order, in one namespace and an empty folder.

A `py` block needs a GPU, a simulator or a trainer's config. tests/test_trainers.py and tests/compat
run those that they can; here they are only compiled.
"""

import re
from pathlib import Path

import pytest

from docs import api_page

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
MARKDOWN = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])
PAGES = [page for page in MARKDOWN if BLOCK.search(page.read_text())]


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


@pytest.mark.parametrize("page", MARKDOWN, ids=lambda page: str(page.relative_to(ROOT)))
def test_no_block_escapes(page):
    text = page.read_text()
    fences = re.findall(r"^[ >]*(?:```|~~~).*", text, re.MULTILINE)
    assert set(fences[::2]) <= {"```python", "```py", "```sh", "```text", "```diff"}
    for code in re.findall(r"^```py\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        compile(code, str(page), "exec")


def test_the_api_page_is_current():
    assert api_page.PAGE.read_text() == api_page.page(), "docs/api.md is stale: run `make api`"
