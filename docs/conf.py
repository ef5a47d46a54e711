"""Sphinx configuration. Build the site with `sphinx-build -W docs <output directory>`."""

import functools
import importlib.metadata
import inspect
import re
import shutil
from pathlib import Path

import pkjax

DOCS_DIRECTORY = Path(__file__).parent
API_DIRECTORY = DOCS_DIRECTORY / "api"

project = "pkjax"
release = importlib.metadata.version("pkjax")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = f"pkjax {release}"
html_show_copyright = False
default_role = "code"
myst_heading_anchors = 4
toc_object_entries_show_parents = "hide"

autosummary_generate = False
autodoc_member_order = "groupwise"
# The docstrings give the shapes; jaxtyping annotations make signatures unreadable.
autodoc_typehints = "none"
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "special-members": "__call__, __getitem__",
    # Document inherited members, except those of these base classes.
    "inherited-members": "object, float, tuple, BaseException, ndarray, Generic, Protocol",
}
napoleon_numpy_docstring = False
# Render `Attributes:` as a field list without annotations. As directives, they would duplicate properties.
napoleon_use_ivar = True
napoleon_attr_annotations = False

# Members of public classes that only other modules of pkjax call.
INTERNAL_MEMBERS = {
    *("attach_to_bounds", "get_bounding_cell", "intersect_box", "sample_start_points", "stack_results"),
    *("compute_float64_occupancy", "get_encodings", "get_rewards", "run_planner", "tabulate_policy"),
    *("validate_table", "dynamics", "act_all_steps", "compute_outputs", "explain_missing_starts"),
    *("evaluate_profile", "build_member_batch", "compute_upper_bound", "find_worst_case", "get_blocks"),
    *("get_dynamics", "make_search_fn", "maximize_objective", "pad", "sample_param_batch", "select_top_k"),
}

MODULE_PAGE = """\
{name}
{underline}

.. automodule:: {name}
   :no-members:
   :no-inherited-members:
   :no-special-members:

.. autosummary::
   :signatures: none

{summary}

{members}
"""


def write_api_pages(app):
    """Write one page for `pkjax` and one for each namespace that it exports, from their `__all__`."""
    shutil.rmtree(API_DIRECTORY, ignore_errors=True)
    API_DIRECTORY.mkdir()
    exports = [getattr(pkjax, name) for name in pkjax.__all__]
    for module in [pkjax, *filter(inspect.ismodule, exports)]:
        directives = {
            name: "autoclass" if inspect.isclass(value) else "autofunction" if callable(value) else "autodata"
            for name in sorted(module.__all__, key=str.lower)
            if not inspect.ismodule(value := getattr(module, name))
        }
        page = MODULE_PAGE.format(
            name=module.__name__,
            underline="=" * len(module.__name__),
            summary="\n".join(f"   {name}" for name in directives),
            members="\n\n".join(f".. {directive}:: {name}" for name, directive in directives.items()),
        )
        (API_DIRECTORY / f"{module.__name__}.rst").write_text(page, encoding="utf-8")


def prepend_readme(app, docname, source):
    """Start the index page with the README, with its links made relative to docs/."""
    if docname == "index":
        readme_path = DOCS_DIRECTORY.parent / "README.md"
        app.env.note_dependency(str(readme_path))
        readme = re.sub(r"\]\((?!#|\w+:)", "](../", readme_path.read_text(encoding="utf-8"))
        source[0] = readme.replace("](../docs/", "](") + "\n" + source[0]


def skip_data_attributes(app, object_type, name, member, skip, options):
    """Skip internal members, fields and class constants: `Attributes:` documents the public fields."""
    if name in INTERNAL_MEMBERS:
        return True
    is_property = isinstance(member, property | functools.cached_property)
    return None if is_property or inspect.isroutine(member) else True


def add_inherited_attributes(app, object_type, name, documented, options, lines):
    """Append the `Attributes:` entries of base classes that a class's docstring does not repeat."""
    if object_type != "class" or not inspect.isclass(documented):
        return
    entries = {}
    for base in documented.__mro__:
        section = re.search(r"^Attributes:\n((?: +.*\n)+)", inspect.cleandoc(base.__doc__ or "") + "\n", re.M)
        for entry, attribute in re.findall(
            r"^( {4}(\w+).*(?:\n {5}.*)*)", section[1] if section else "", re.M
        ):
            entries.setdefault(attribute, "" if base is documented else entry)
    if inherited := [line for entry in entries.values() for line in entry.splitlines()]:
        if "Attributes:" in lines:
            index = lines.index("Attributes:") + 1
            lines[index:index] = inherited
        else:
            lines += ["", "Attributes:", *inherited, ""]


def hide_private_signatures(app, object_type, name, documented, options, signature, return_annotation):
    """Hide a constructor that takes private fields: pkjax creates such results, and users do not."""
    if object_type == "class" and re.search(r"[( ]_\w+[,=)]", signature or ""):
        return "", None
    return None


def setup(app):
    app.connect("builder-inited", write_api_pages, priority=400)
    app.connect("source-read", prepend_readme)
    app.connect("autodoc-skip-member", skip_data_attributes)
    app.connect("autodoc-process-docstring", add_inherited_attributes, priority=400)  # Before napoleon.
    app.connect("autodoc-process-signature", hide_private_signatures)
