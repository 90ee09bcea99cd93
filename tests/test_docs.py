"""The manual's examples run."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize("page", sorted(name for name, blocks in PAGES.items() if blocks))
def test_a_pages_examples_run_and_print_what_their_comments_show(page, capsys):
    code = "\n".join(PAGES[page])
    exec(compile(code, page, "exec"), {})
    printed = capsys.readouterr().out
    for shown in re.findall(r"^print\(.*\)\n# (.*)$", code, re.M):
        assert shown in printed


@pytest.mark.parametrize("path", sorted(ROOT.glob("tutorials/*.py")), ids=lambda path: path.stem)
def test_a_tutorial_runs_to_a_result(path):
    result = runpy.run_path(str(path))["result"]
    assert result.status != "unconverged"
