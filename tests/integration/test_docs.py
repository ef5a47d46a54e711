"""Examples and links in the manual, the notebooks and the public docstrings."""

import doctest
import inspect
import re

import nbclient
import nbformat
import pytest
from support import ROOT

import pkjax as pk

EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
MODULES = [pk, *(module for name in pk.__all__ if inspect.ismodule(module := getattr(pk, name)))]


def has_useful_example(name, docstring):
    """Return whether some doctest calls `name`, or checks an output other than that of a type test."""
    return any(
        re.search(rf"\b{name}\(", example.source) or example.want
        for example in doctest.DocTestParser().get_examples(docstring or "")
        if not re.search(r"\b(isinstance|issubclass)\(", example.source)
    )


@pytest.mark.long
@pytest.mark.parametrize("page", EXAMPLES)
def test_manual_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {"__name__": "__main__"})


@pytest.mark.long
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebook_runs_and_reproduces_its_figure_count(path):
    def count_figures(notebook):
        return sum(
            "image/png" in output.get("data", ())
            for cell in notebook.cells
            for output in cell.get("outputs", ())
        )

    expected_count = count_figures(nbformat.read(path, 4))
    assert count_figures(nbclient.execute(nbformat.read(path, 4), timeout=900)) == expected_count > 0


def test_public_names_have_useful_examples():
    exports = [(name, getattr(module, name)) for module in MODULES for name in module.__all__]
    exports = [(name, value) for name, value in exports if value not in MODULES]
    assert len(exports) > 100
    assert [name for name, value in exports if not has_useful_example(name, value.__doc__)] == []


def test_manual_links_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            text = (page.parent / file if file else page).read_text()
            headings = [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
                for title in re.findall("#+ (.*)", text)
            ]
            assert not heading or heading in headings, (page.name, file, heading)
