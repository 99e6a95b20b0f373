"""Escaping of user-supplied text for Markdown and LaTeX."""

import re

_LATEX_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\\": r"\textbackslash{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "!": "{!}", "?": "{?}"}
)


def escape_markdown(text: object) -> str:
    """Return `text` with whitespace collapsed and Markdown's special characters escaped."""
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(str(text).split()))


def escape_latex(text: object) -> str:
    """Return `text` with whitespace collapsed and LaTeX's special characters escaped.

    Characters that pdfLaTeX has no glyph for are written as their code points.
    """
    escaped = " ".join(str(text).split()).translate(_LATEX_ESCAPES)
    return re.sub(r"[^ -~à-ïñ-ýÀ-ÏÑ-Ýß]", lambda match: f"{{[}}U+{ord(match[0]):04X}{{]}}", escaped)
