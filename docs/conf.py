"""Sphinx settings: sphinx-build -W docs build/html"""

import cynn

project = "cynn"
release = cynn.__version__
html_theme = "furo"
html_title = f"cynn {release}"
html_show_copyright = False
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]

myst_heading_anchors = 3
default_role = "code"
autodoc_default_options = {"members": True}
autodoc_member_order = "groupwise"
autodoc_typehints = "none"
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"


def skip_generated_member(app, kind, name, member, skip, options):
    """scikit-learn generates these methods, with links into its own manual."""
    return True if name.startswith("set_") and name.endswith("_request") else None


def setup(app):
    app.connect("autodoc-skip-member", skip_generated_member)
