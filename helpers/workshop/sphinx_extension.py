"""What the site adds to Sphinx: formulas that need no script, and a slide deck beside each lesson."""

from pathlib import Path
from typing import Any

from docutils import nodes
from math_core import LatexError, LatexToMathML
from sphinx.application import Sphinx
from sphinx.util.logging import getLogger


def write_mathml(writer: Any, formula: nodes.Element) -> None:
    is_block = isinstance(formula, nodes.math_block)
    try:
        mathml = LatexToMathML(fancy_error=False).convert_with_local_state(formula.astext(), displaystyle=is_block)
    except LatexError as error:
        getLogger(__name__).warning(f"The formula {formula.astext()} is not typeset: {error}", location=formula)
        mathml = f"<code>{writer.encode(formula.astext())}</code>"
    writer.body.append(mathml)
    raise nodes.SkipNode


def write_deck(app: Any, name: str, template: str, page: dict[str, Any], doctree: object) -> None:
    """A deck holds the lesson's whole page. The browser cuts it into slides, because only it knows what fits."""
    if page.get("page_source_suffix") == ".ipynb":
        deck = Path(app.outdir, f"{name}_slides.html")
        deck.parent.mkdir(exist_ok=True)
        deck.write_text(app.builder.templates.render("slides.html", page), encoding="utf-8")
        page["body"] = f'<a class="to-slides" href="{deck.name}">Slides</a>{page["body"]}'


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (write_mathml, None), (write_mathml, None))
    app.connect("html-page-context", write_deck)
