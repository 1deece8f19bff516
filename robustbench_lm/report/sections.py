"""The page's table of contents: what each section beneath the answer shows, and which start folded."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from robustbench_lm.report import audit, breakdown, caveats, labels, methods, tabulation, wording
from robustbench_lm.report.blocks import Block, Chart, Charts, Part, Section
from robustbench_lm.report.opening import is_one_model
from robustbench_lm.report.plots import (
    attacks,
    budget,
    cost,
    curves,
    features,
    gallery,
    margins,
    sweeps,
    threats,
)
from robustbench_lm.report.plots.canvas import Canvas, theme
from robustbench_lm.report.view import BALANCED, CLEAN, RunView, Scope

_GEOMETRY = ("angular_margin", "intra_class_angle", "inter_class_angle")
_VERIFICATION = ("verification_accuracy", "verification_auc")
_BY_REGIME = {
    "last_accuracy": "Accuracy of the last checkpoint",
    "selected_accuracy": "Accuracy of the checkpoint selected on validation data",
    "memorised_noise": "Wrong labels that the model memorised",
    "wrong_label_auc": "How well a low mean margin picks out the wrong labels (AUC)",
    "realised_noise": "Training labels that are actually wrong",
}
#: The sections that show every data set and model together.
_ACROSS_SCOPES = ("methods", "sweeps")
#: The sections that show or name single examples.
WITH_EXAMPLES = ("groups", "weakest", "labels", "witnesses")


class _Entry(NamedTuple):
    anchor: str
    title: str
    blocks: Callable[[Scope], Sequence[Block]]
    introduction: str


def sections(view: RunView) -> list[Section]:
    """The sections that have anything to show."""
    attacked = any(tabulation.is_attacked(view, scope.main) for scope in view.scopes)
    evidence = "budget" if attacked or not any(scope.regimes for scope in view.scopes) else "regimes"
    opened = {"leaderboard", "sweeps" if sweeps.sweeps(view) or len(view.scopes) > 1 else evidence}
    opened |= {"threats"} if "budget" in opened else set()
    if is_one_model(view):
        opened = {"leaderboard", "classes", "groups", "weakest", "witnesses"}
    found = []
    with theme():
        for anchor, title, blocks, introduction in _outline(_Contents(view), attacked):
            if anchor in WITH_EXAMPLES and not view.shows_examples:
                continue
            if anchor in _ACROSS_SCOPES:
                parts = [Part("", tuple(blocks(scope))) for scope in view.scopes[:1]]
            else:
                parts = [Part(wording.scope_label(view, s.main), tuple(blocks(s))) for s in view.scopes]
            if filled := tuple(part for part in parts if part.blocks):
                found.append(Section(anchor, title, introduction, filled, folded=anchor not in opened))
    return sorted(found, key=lambda section: section.folded)


def _outline(contents: "_Contents", attacked: bool) -> list[_Entry]:
    view = contents.view
    return [
        _Entry(
            "leaderboard",
            "Leaderboard",
            contents.leaderboard,
            "Worst case is the share of examples that no attack broke at that level. A margin is the distance "
            "to the closest misclassified point found. A stronger attack can only lower them." * attacked,
        ),
        _Entry("threats", "Methods against threats", contents.threats, ""),
        _Entry(
            "classes",
            "Classes",
            partial(contents.per_model, breakdown.class_tables),
            "The weakest come first.",
        ),
        _Entry(
            "groups",
            "Accuracy by other columns",
            partial(contents.per_model, breakdown.group_tables),
            "Ranges are 95% intervals over the group's examples. The weakest group comes first.",
        ),
        _Entry(
            "weakest",
            "Weakest examples",
            partial(contents.per_model, breakdown.example_listings),
            "An example without a file name or a row id goes by its position, counted from 0.",
        ),
        _Entry(
            "witnesses",
            "Adversarial examples",
            contents.adversarial_examples,
            "Each is the closest misclassified point found for a correctly classified input. Only those within "
            "a budget count against the accuracy at that budget.",
        ),
        _Entry(
            "attacks",
            "Accuracy under each attack",
            contents.by_attack,
            "leaderboard.tex has these too. Clean accuracy may be taken on more examples than were attacked.",
        ),
        _Entry("sweeps", "Sweeps", contents.sweeps, "Methods that differ in one number, as a curve over it."),
        _Entry(
            "budget",
            "Accuracy by "
            + wording.listed(["budget"] * attacked + ["training time"] * (not view.run.history.empty)),
            contents.budget,
            "",
        ),
        _Entry(
            "corruptions",
            "Corruptions and further test sets",
            contents.corruptions,
            "The accuracy at a severity counts the images of that severity alone. The worst case also needs the clean "
            "image and every milder one to be right. These corruptions are no published test set.",
        ),
        _Entry("methods", "What each method is", lambda _: methods.descriptions(view), ""),
        _Entry(
            "regimes",
            "Label noise and little data",
            contents.regimes,
            "Accuracy on the clean test set. For a given seed, every method sees the same examples and the "
            "same wrong labels.",
        ),
        _Entry(
            "labels",
            "Most suspicious training labels",
            partial(labels.suspicious_labels, view),
            "The margin is the given label's logit less the best other, averaged over the training. The lowest "
            "belong to wrong labels and to hard examples. Examples count from 0.",
        ),
        _Entry(
            "audit",
            "Masked gradients and other warnings",
            contents.audit,
            "Papers often report FGSM, PGD or CW alone. The audit flags a model if, with 95% confidence, more than a "
            "tenth of the examples survive PGD and fall to another attack. That faults PGD, not the worst case.",
        ),
        _Entry(
            "margins",
            "Margins",
            contents.margins,
            "The measured margin comes from an attack. The first-order estimate divides the difference of two "
            "logits by the length of its gradient, and is exact only for a linear model.",
        ),
        _Entry(
            "features",
            "Feature geometry",
            contents.features,
            "Test examples' unit feature vectors, on their first two principal axes, for one seed. Colours "
            f"here are classes, at most {features.MOST_CLASSES}. Two axes hide much, so trust the angles, "
            "which use every dimension.",
        ),
        _Entry(
            "training",
            "Training curves, time and memory",
            contents.training,
            "Curves are means over the seeds that finished. "
            "Times depend on what else the machine was doing, and memory counts tensors only.",
        ),
        _Entry(
            "tuning",
            "Tuning",
            partial(methods.tuning, view),
            "Settings were chosen on validation data, never on the test set.",
        ),
        _Entry(
            "failures",
            "Failed trials",
            partial(caveats.failure_listing, view),
            "These trials are in no mean. A method that lost a seed cannot be called better.",
        ),
    ]


def _folded(blocks: Iterable[Block]) -> list[Block]:
    return [replace(block, folded=True) for block in blocks]


def _charts(charts: Iterable[Chart], *, small: bool = False) -> list[Block]:
    return [Charts(found, small)] if (found := tuple(charts)) else []


class _Contents:
    """The blocks of each section, for one data set and model at a time."""

    def __init__(self, view: RunView) -> None:
        self.view, self.canvas = view, Canvas(view)

    def leaderboard(self, scope: Scope) -> list[Block]:
        view, condition = self.view, scope.main
        further = self._table(scope, "Further metrics", *tabulation.further_metrics(view))
        if is_one_model(view):  # the answer has every value
            return further
        columns = tabulation.sources(view, condition, tabulation.leading_measures(view, condition))
        differences = tabulation.differences(
            view, f"Differences from {view.baseline}, with p-values", columns
        )
        tables = tabulation.leaderboard(view, condition) + tabulation.attacked_checkpoints(view, scope)
        overfitting = _charts(curves.robust_overfitting(self.canvas, condition))
        return [*tables, *further, *overfitting, *_folded(differences)]

    def threats(self, scope: Scope) -> list[Block]:
        return _charts(threats.methods_by_threat(self.canvas, scope.main))

    def by_attack(self, scope: Scope) -> list[Block]:
        return [*tabulation.by_attack(self.view, scope.main)]

    def per_model(self, blocks: Callable[..., Sequence[Block]], scope: Scope) -> list[Block]:
        models = self.view.methods(scope.main) if self.view.is_eval else []
        return [block for model in models for block in blocks(self.view, scope.main, model)]

    def sweeps(self, _: Scope) -> list[Block]:
        return _charts(c for scope in self.view.scopes for c in sweeps.against_setting(self.canvas, scope))

    def budget(self, scope: Scope) -> list[Block]:
        canvas, condition = self.canvas, scope.main
        charts = budget.against_eps(canvas, condition)
        return [
            *_charts(charts + cost.against_training_time(canvas, scope)),
            *_folded(self._table(scope, "Under Gaussian noise", "gaussian_accuracy")),
        ]

    def corruptions(self, scope: Scope) -> list[Block]:
        tables = tabulation.by_corruption(self.view, scope.main)
        return [*tables[:1], *_folded(tables[1:])]

    def regimes(self, scope: Scope) -> list[Block]:
        if not scope.regimes:
            return []
        view, canvas = self.view, self.canvas
        charts = curves.against_label_noise(canvas, scope) + curves.against_train_size(canvas, scope)
        title = f"Differences in test accuracy from {view.baseline}, with p-values"
        first, *tables = tabulation.regime_tables(view, scope)
        tables += tabulation.differences(view, title, tabulation.across_conditions(view, scope, CLEAN))
        further = {
            name: wording.metric_name(name)
            for name in tabulation.further_metrics(view)
            if name != BALANCED.metric
        }
        for metric, title in (_BY_REGIME | further).items():
            measures = dict.fromkeys(
                m for condition in scope.conditions for m in view.measures(condition, metric)
            )
            columns = [column for m in measures for column in tabulation.across_conditions(view, scope, m)]
            tables += tabulation.values(view, title, columns)
        return [*_charts(charts + curves.memorisation(canvas, scope)), first, *_folded(tables)]

    def audit(self, scope: Scope) -> list[Block]:
        view, condition = self.view, scope.main
        return [
            *audit.masking_listing(view, scope),
            *audit.warning_listing(view, scope),
            *_charts(attacks.beside_worst_case(self.canvas, condition)),
        ]

    def adversarial_examples(self, scope: Scope) -> list[Block]:
        found = gallery.galleries(self.canvas, scope.main)
        return [*found[:1], *_folded(found[1:])]

    def margins(self, scope: Scope) -> list[Block]:
        canvas, condition = self.canvas, scope.main
        at_input = ("median_margin_lower", "median_margin", "median_margin_estimate")
        tables = self._table(scope, "Median margins at the input", *at_input)
        tables += self._table(scope, "Median margins by layer", "layer_margin")
        tables += self._table(scope, "Median margins by layer, normalised", "normalised_layer_margin")
        return _charts(
            margins.at_the_input(canvas, condition) + margins.at_hidden_layers(canvas, condition)
        ) + _folded(tables)

    def features(self, scope: Scope) -> list[Block]:
        table = self._table(scope, "Angles and pair verification", *_GEOMETRY, *_VERIFICATION)
        return _charts(features.projections(self.canvas, scope.main), small=True) + table

    def training(self, scope: Scope) -> list[Block]:
        shown = scope.regimes or tabulation.attacked_checkpoints(self.view, scope)
        checkpoints = () if shown else ("last_accuracy", "selected_accuracy")
        return [
            *_charts(curves.training_curves(self.canvas, scope)),
            *self._table(scope, "Test accuracy by stopping rule", *checkpoints),
            *self._table(scope, "Cost of one training", "train_seconds", "train_steps", "peak_memory_mb"),
        ]

    def _table(self, scope: Scope, title: str, *metrics: str) -> list[Block]:
        return [*tabulation.of_metrics(self.view, scope.main, title, *metrics)]
