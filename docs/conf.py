"""Sphinx's settings for the manual. Building it needs no network."""

from typing import Any

from sphinx.application import Sphinx
from sphinx.domains.python import PythonDomain

import labkit

project = "labkit"
release = labkit.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"
smartquotes = False  # so that values such as "cpu" can be copied

autodoc_member_order = "bysource"
autodoc_typehints = "none"  # they name internal modules, and the docstrings give the types
napoleon_custom_sections = [("Attributes", "params_style")]


class _WithoutInternalModule:
    """Shows `Timing`, not `labkit.timing.result.Timing`: module paths are not part of the API."""

    options: dict[str, Any]

    def run(self) -> Any:
        if self.options.get("module") not in ("labkit", "labkit.suites"):
            self.options["module"] = ""
        return super().run()


def setup(app: Sphinx) -> None:
    for kind in ("class", "method", "property"):
        directive = type(kind, (_WithoutInternalModule, PythonDomain.directives[kind]), {})
        app.add_directive_to_domain("py", kind, directive, override=True)
