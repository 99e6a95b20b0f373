"""Rendering of leaderboards as HTML, Markdown and LaTeX."""

from typing import Literal

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..results.run_result import RunResult
from . import charts, escaping
from .bibtex import format_bibtex
from .leaderboard import build_leaderboard

Format = Literal["html", "markdown", "latex"]


def render_report(run: RunResult, report_format: Format) -> str:
    """Return the report of `run` in `report_format`.

    All values are escaped, so that user-supplied text is never interpreted as markup.
    """
    environment = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=report_format == "html",
        finalize={"markdown": escaping.escape_markdown, "latex": escaping.escape_latex}.get(report_format),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(f"{report_format}.j2").render(
        leaderboard=build_leaderboard(run), run=run, charts=charts, format_bibtex=format_bibtex
    )
