"""The pages of the manual, and their examples."""

import contextlib
import re
from pathlib import Path

import matplotlib

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL)


def program(page):
    """Blocks marked `python` run. Those marked `py` need files or machines of the reader's."""
    return "\n".join(blocks(page, "python"))


def run_examples(page, folder):
    matplotlib.use("agg")
    with contextlib.chdir(folder):
        exec(compile(program(page), str(page), "exec", dont_inherit=True), {"__name__": __name__})
