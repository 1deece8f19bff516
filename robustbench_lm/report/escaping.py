"""Names that users chose, made inert in the formats that would otherwise interpret them."""

import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029]+")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# Punctuation that acts anywhere, an underscore that is not inside a word, and what opens a block.
_MARKDOWN = re.compile(r"[&<>\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|:(?=//)|(?<=www)\.")
_NUMBERED = re.compile(r"^(\d+)([.)])(?= |$)")

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # After the `\\` that ends a table row, these two would be read as its arguments.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "ε": r"$\varepsilon$",
    "∞": r"$\infty$",
    "\N{GREEK SMALL LETTER SIGMA}": r"$\sigma$",
    "▲": r"$\uparrow$",
    "▼": r"$\downarrow$",
    "△": r"$(\uparrow)$",
    "▽": r"$(\downarrow)$",
    "±": r"$\pm$",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "\xa0": "~",
    "°": r"\textdegree{}",
    "\N{MINUS SIGN}": "$-$",
    "\N{EN DASH}": "--",
}


def one_line(text: object) -> str:
    """The text with each run of line breaks and control characters replaced by a space."""
    return _CONTROL.sub(" ", str(text))


def markdown(text: object) -> str:
    """The text as Markdown that shows it literally, in a sentence, a heading or a table cell."""
    escaped = _MARKDOWN.sub(lambda found: _ENTITIES.get(found[0], "\\" + found[0]), one_line(text).strip())
    return _NUMBERED.sub(r"\1\\\2", escaped)


def latex(text: object) -> str:
    """The text as LaTeX that typesets it literally, outside math mode."""
    return "".join(_LATEX.get(character, character) for character in one_line(text))
