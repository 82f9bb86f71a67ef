"""The manual's links lead somewhere, and the docstrings' examples give what they show."""

import doctest
import inspect
import re
from pathlib import Path

import dask
import pytest

import dask_boost

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")])
PUBLIC = [name for name in dask_boost.__all__ if name != "__version__"]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_of_a_docstring(client, name):
    docstring = inspect.getdoc(getattr(dask_boost, name))
    scope = {"client": client, "dask_boost": dask_boost}
    test = doctest.DocTestParser().get_doctest(docstring, scope, name, None, 0)
    with dask.config.set({"boost.progress": False}, scheduler=client):
        failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert (failed, bool(attempted)) == (0, True)
