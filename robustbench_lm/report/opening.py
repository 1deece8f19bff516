"""What the page, summary.md and the terminal all open with, so that they cannot disagree."""

from dataclasses import dataclass

from robustbench_lm.report import one_model
from robustbench_lm.report.answer import answers
from robustbench_lm.report.blocks import Answer, Statement
from robustbench_lm.report.caveats import caveats
from robustbench_lm.report.next_steps import next_steps
from robustbench_lm.report.view import CLEAN, RunView


@dataclass(frozen=True)
class Opening:
    answers: list[Answer]
    caveats: list[Statement]
    next_steps: list[Statement]


def is_one_model(view: RunView) -> bool:
    alone = view.is_eval and len(view.all_methods) == len(view.scopes) == 1
    return alone and bool(view.readings(view.scopes[0].main, CLEAN))


def opening(view: RunView) -> Opening:
    if is_one_model(view):
        return Opening([one_model.answer(view)], caveats(view), list(next_steps(view)))
    return Opening(answers(view), caveats(view), [])
