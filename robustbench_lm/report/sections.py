"""The report's table of contents: what each section shows, and what it tells the reader."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from robustbench_lm.report import boards, incidents, wording
from robustbench_lm.report.blocks import Block, Chart, Charts, Part, Section
from robustbench_lm.report.plots import attacks, budget, curves, features, gallery, margins
from robustbench_lm.report.plots.canvas import Canvas, theme
from robustbench_lm.report.view import BALANCED, CLEAN, Measure, RunView, Scope
from robustbench_lm.results.schema import RECORDED

_GEOMETRY = ("angular_margin", "intra_class_angle", "inter_class_angle")
_VERIFICATION = ("verification_accuracy", "verification_auc")
_BY_REGIME = {
    "last_accuracy": "Accuracy of the last checkpoint",
    "selected_accuracy": "Accuracy of the checkpoint selected on validation data",
    "memorised_noise": "Wrong labels that the model memorised",
    "wrong_label_auc": "How well a low mean margin picks out the wrong labels (AUC)",
    "realised_noise": "Training labels that are actually wrong",
}
#: In a view with more rows than this, supporting tables are folded away.
_FEW_ROWS = 8


def sections(view: RunView) -> list[Section]:
    """The sections that have anything to show."""
    contents = _Contents(view)
    outline: list[tuple[str, str, Callable[[Scope], Sequence[Block]], str]] = [
        (
            "leaderboard",
            "Leaderboard",
            contents.leaderboard,
            "Worst case is the share of examples that no attack broke within the budget. A margin is the "
            "distance to the closest misclassified point found. Both are upper bounds: a stronger attack can "
            "only lower them.",
        ),
        (
            "attacks",
            "Textbook attacks and the worst case",
            contents.attacks,
            "Papers often report FGSM, PGD or CW alone. Where PGD or CW leaves clearly more accuracy than "
            "the worst case, it overstates the method: suspect masked gradients. Each plot shows the "
            "budget with the widest such gap. In the tables, the small value is the excess over the worst "
            f"case, shaded for PGD and CW from {100 * boards.OVERSTATEMENT:g} points.",
        ),
        (
            "audit",
            "Audit warnings",
            lambda scope: incidents.warnings(view, scope),
            f"Signs that a value may be too high. A warning marks the values that it affects with "
            f"{wording.WARNED}, and keeps a method from being called better on them.",
        ),
        (
            "budget",
            "Accuracy against the budget",
            contents.budget,
            "The accuracy that is left as the attacker may move each input further.",
        ),
        (
            "regimes",
            "Label noise and small training sets",
            contents.regimes,
            "Accuracy on the clean test set. For a given seed, every method sees the same examples and the "
            "same wrong labels.",
        ),
        (
            "margins",
            "Margins",
            contents.margins,
            "The measured margin comes from an attack. The first-order estimate divides the difference of two "
            "logits by the length of its gradient, and is exact only for a linear model.",
        ),
        (
            "features",
            "Feature geometry",
            contents.features,
            "Test examples' unit feature vectors, on their first two principal axes, for one seed. Colours "
            f"here are classes, at most {features.MOST_CLASSES}. Two axes hide much, so trust the angles, "
            "which use every dimension.",
        ),
        (
            "witnesses",
            "Adversarial examples",
            contents.adversarial_examples,
            "Each is a misclassified point near a correctly classified input. Each triple shows the "
            "input, the adversarial example, and their difference stretched to full contrast, above the true and the "
            "predicted class and the distance.",
        ),
        (
            "training",
            "Training and cost",
            contents.training,
            "Curves are means over the seeds that finished. "
            "Times depend on what else the machine was doing, and memory counts tensors only.",
        ),
        (
            "tuning",
            "Tuning",
            lambda scope: incidents.tuning(view, scope),
            "Settings were chosen on validation data, never on the test set.",
        ),
        (
            "failures",
            "Failed trials",
            lambda scope: incidents.failures(view, scope),
            "These trials are in no mean. A method that lost a seed cannot be called better.",
        ),
    ]
    found = []
    with theme():
        for anchor, title, blocks, introduction in outline:
            parts = (Part(wording.scope_name(scope.main), tuple(blocks(scope))) for scope in view.scopes)
            if filled := tuple(part for part in parts if part.blocks):
                found.append(Section(anchor, title, introduction, filled))
    return found


class _Contents:
    """The blocks of each section, for one data set and model at a time."""

    def __init__(self, view: RunView) -> None:
        self.view, self.canvas = view, Canvas(view)
        self.large = sum(len(view.methods(scope.main)) for scope in view.scopes) > _FEW_ROWS

    def leaderboard(self, scope: Scope) -> list[Block]:
        view, cell = self.view, scope.main
        columns = boards.sources(cell, boards.leading_measures(view, cell))
        differences = boards.differences(view, f"Difference from {view.baseline}, paired by seed", columns)
        blocks: list[Block] = [*boards.leaderboard(view, cell), *boards.folded(differences, self.large)]
        return blocks + self._table(scope, "Further metrics", *self._further())

    def attacks(self, scope: Scope) -> list[Block]:
        view, cell = self.view, scope.main
        telling = attacks.most_telling(view, cell)
        charts = (attacks.beside_worst_case(self.canvas, cell, worst) for worst in telling)
        blocks = self._charts(scope, charts, legend=False)
        for worst in sorted(view.worst_cases(cell), key=lambda worst: worst not in telling):
            blocks += boards.folded(boards.by_attack(view, cell, worst), self.large or worst not in telling)
        return blocks

    def budget(self, scope: Scope) -> list[Block]:
        canvas, cell = self.canvas, scope.main
        charts = budget.against_eps(canvas, cell) + budget.against_gaussian_noise(canvas, cell)
        return [
            *self._charts(scope, charts),
            *self._table(scope, "Under Gaussian noise", "gaussian_accuracy"),
        ]

    def regimes(self, scope: Scope) -> list[Block]:
        if not scope.regimes:
            return []
        view, canvas = self.view, self.canvas
        charts = curves.against_label_noise(canvas, scope) + curves.against_train_size(canvas, scope)
        title = f"Difference in clean accuracy from {view.baseline}, paired by seed"
        differences = boards.differences(view, title, boards.across_cells(view, scope, CLEAN))
        blocks = [
            *self._charts(scope, charts),
            *boards.regime_boards(view, scope),
            *boards.folded(differences),
        ]
        further = {name: wording.metric_name(name) for name in self._further() if name != BALANCED.metric}
        for metric, title in (_BY_REGIME | further).items():
            found = boards.values(view, title, boards.across_cells(view, scope, Measure(metric)))
            blocks += boards.folded(found, self.large or metric.endswith("_noise"))
        return blocks

    def margins(self, scope: Scope) -> list[Block]:
        canvas, cell = self.canvas, scope.main
        return [
            *self._charts(scope, margins.at_the_input(canvas, cell) + margins.at_hidden_layers(canvas, cell)),
            *self._table(
                scope,
                "Median margins at the input",
                "median_margin_lower",
                "median_margin",
                "median_margin_estimate",
                fold=True,
            ),
            *self._table(scope, "Median margins by layer", "layer_margin", fold=True),
            *self._table(scope, "Median margins by layer, normalised", "normalised_layer_margin", fold=True),
        ]

    def features(self, scope: Scope) -> list[Block]:
        charts = tuple(features.projections(self.canvas, scope.main))
        table = self._table(scope, "Angles and pair verification", *_GEOMETRY, *_VERIFICATION)
        return [Charts(charts, small=True), *table] if charts else table

    def adversarial_examples(self, scope: Scope) -> list[Block]:
        found = gallery.galleries(self.canvas, scope.main)
        first = scope == self.view.scopes[0] or not self.large
        return [replace(one, folded=position > 0 or not first) for position, one in enumerate(found)]

    def training(self, scope: Scope) -> list[Block]:
        checkpoints = () if scope.regimes else ("last_accuracy", "selected_accuracy")
        return [
            *self._charts(scope, curves.training_curves(self.canvas, scope)),
            *self._table(scope, "Test accuracy by stopping rule", *checkpoints),
            *self._table(scope, "Cost of one training", "train_seconds", "train_steps", "peak_memory_mb"),
        ]

    def _further(self) -> list[str]:
        """The registered metrics that the study asked for."""
        found = self.view.run.results["metric"].unique()
        unasked = {BALANCED.metric} - self.view.directions.keys()
        return [name for name in found if name not in (*RECORDED, *_BY_REGIME, *unasked)]

    def _charts(self, scope: Scope, charts: Iterable[Chart], *, legend: bool = True) -> list[Block]:
        view, charts = self.view, tuple(charts)
        finished = {method for cell in scope.cells for method in view.readings(cell, CLEAN)}
        methods = tuple(method for method in view.all_methods if legend and method in finished)
        return [Charts(charts, methods)] if charts else []

    def _table(self, scope: Scope, title: str, *metrics: str, fold: bool = False) -> list[Block]:
        columns = boards.sources(scope.main, self.view.measures(scope.main, *metrics))
        return [*boards.folded(boards.values(self.view, title, columns), fold or self.large)]
