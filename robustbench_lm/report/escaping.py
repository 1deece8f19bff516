"""Names that users chose, made inert in the formats that would otherwise interpret them."""

import re
import unicodedata

_CONTROL = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029]+")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# Punctuation that acts anywhere, an underscore that is not inside a word, and what opens a block.
_MARKDOWN = re.compile(r"[&<>\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|:(?=//)|(?<=www)\.")
# GitHub reads these as a user and as an issue even when they are escaped, but not with a word joiner inside.
_REFERENCE = re.compile(r"(@(?=\w)|#(?=\d)|\bGH-(?=\d))")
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
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "≈": r"$\approx$",
    "→": r"$\to$",
    "∇": r"$\nabla$",
    "\N{SCRIPT SMALL L}": r"$\ell$",
}
_GREEK = "alpha beta gamma delta zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi omega"
_GREEK += " Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
_LATEX |= {
    unicodedata.lookup(
        f"GREEK {'SMALL' if name.islower() else 'CAPITAL'} LETTER {name}".replace("ambda", "amda")
    ): f"$\\{name}$"
    for name in _GREEK.split()
}
#: The accents and the other characters beyond ASCII that pdflatex can set without a package.
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_PLAIN = "ßæÆøØłŁœŒ·§©£€\N{EM DASH}\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}“”"


def one_line(text: object) -> str:
    """The text with each run of line breaks and control characters replaced by a space."""
    return _CONTROL.sub(" ", str(text))


def markdown(text: object) -> str:
    """The text as Markdown that shows it literally, in a sentence, a heading or a table cell."""
    escaped = _MARKDOWN.sub(lambda found: _ENTITIES.get(found[0], "\\" + found[0]), one_line(text).strip())
    return _REFERENCE.sub(r"\1&#8288;", _NUMBERED.sub(r"\1\\\2", escaped))


def latex(text: object) -> str:
    """The text as LaTeX that typesets it literally, outside math mode."""
    return "".join(map(_latex_character, unicodedata.normalize("NFC", one_line(text))))


def _latex_character(character: str) -> str:
    """A character that pdflatex lacks is shown by its code point, so that the table still compiles."""
    if character in _LATEX or character.isascii() or character in _PLAIN:
        return _LATEX.get(character, character)
    parts = unicodedata.normalize("NFKD", character)
    if parts[1:] in _ACCENTS and parts[0].isascii() and parts[0].isalpha():
        return f"\\{_ACCENTS[parts[1]]}{{{parts[0]}}}"
    if parts != character and not any(map(unicodedata.combining, parts)):  # as for ², ₁ and µ
        command = {"<super>": r"\textsuperscript", "<sub>": r"\textsubscript"}.get(
            unicodedata.decomposition(character).split(" ")[0], ""
        )
        return f"{command}{{{''.join(map(_latex_character, parts))}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"
