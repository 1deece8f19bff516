import re

import pytest
from markdown_it import MarkdownIt
from report_fixtures import HOSTILE

from robustbench_lm.report.escaping import latex, markdown

NAMES = [
    *HOSTILE,
    "**a**",
    "_a_",
    "[a](b)",
    "`a`",
    "a\\",
    "&amp;",
    "# a",
    "- a",
    "1. a",
    "~~a~~",
    "![a](b)",
    "a\\|b",
]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("place", ["{}", "## {}", "| {} | b |\n| - | - |"])
def test_markdown_parses_back_to_the_same_plain_text(name, place):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(place.format(markdown(name)))
    first = next(token for token in tokens if token.type == "inline")
    assert [(child.type, child.content) for child in first.children] == [("text", name)]
    assert not any("list" in token.type for token in tokens)


def test_markdown_leaves_ordinary_names_readable_and_keeps_to_one_line():
    assert markdown("large-margin mnist_mlp 0.5") == "large-margin mnist_mlp 0.5"
    assert markdown("a\r\nb") == "a b"
    assert markdown("$x$") == r"\$x\$"  # GitHub would typeset it


@pytest.mark.parametrize("name", ["@octocat", "ours (@org/team)", "#12", "GH-12"])
def test_markdown_mentions_no_user_and_no_issue(name):
    shown = "".join(child.content for child in MarkdownIt().parse(markdown(name))[1].children)
    assert shown.replace("\N{WORD JOINER}", "") == name and not re.search(r"@\w|#\d|GH-\d", shown)


@pytest.mark.parametrize(
    ("name", "escaped"),
    [
        ("$x_1$", r"\$x\_1\$"),
        ("a|b", r"a\textbar{}b"),
        (r"\input{a}", r"\textbackslash{}input\{a\}"),
        ("50% & #1^~", r"50\% \& \#1\textasciicircum{}\textasciitilde{}"),
        ("[a]", "{[}a{]}"),
        ("a\n\nb", "a b"),
        ("β=6, λ, Δ", r"$\beta$=6, $\lambda$, $\Delta$"),
        ("Müller x² 损", r"M\"{u}ller x\textsuperscript{2} {[}U+635F{]}"),
    ],
)
def test_latex(name, escaped):
    assert latex(name) == escaped
