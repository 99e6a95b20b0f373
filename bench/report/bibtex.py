"""BibTeX entries for the methods' papers, parsed from citations of the form `Authors (year), Title`."""

import re
from collections.abc import Iterable

from .escaping import escape_latex


def format_bibtex(citations: Iterable[str | None]) -> str:
    """Return one BibTeX entry for each distinct, non-empty element of `citations`."""
    entries: dict[str, str] = {}
    for citation in dict.fromkeys(filter(None, citations)):
        fields = _parse_citation(citation)
        key = re.sub(r"[^a-z0-9]", "", fields.get("author", citation).split(" ")[0].lower()) + fields.get(
            "year", ""
        )
        while not key or key in entries:
            key += "a"
        lines = "".join(f"  {name} = {{{escape_latex(value)}}},\n" for name, value in fields.items())
        entries[key] = f"@misc{{{key},\n{lines}}}"
    return "\n\n".join(entries.values())


def _parse_citation(citation: str) -> dict[str, str]:
    if year_match := re.fullmatch(r"(.+?) \((\d{4})\),? ?(.*)", citation, re.DOTALL):
        author, year, title = year_match.groups()
    else:
        (author, _, title), year = citation.rpartition(", "), ""
    author = author.replace(" et al.", " and others").replace(", ", " and ")
    return {name: value for name, value in {"author": author, "year": year, "title": title}.items() if value}
