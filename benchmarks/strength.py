"""`fast` and `standard` against the `autoattack` suite: examples broken, time, and passes through the model."""

from collections.abc import Iterable
from statistics import geometric_mean

from subjects import chosen_subjects, timed

from robustbench_lm import evaluate

OURS = ("fast", "standard")


def _cell(values: Iterable[float], form: str = ".0f") -> str:
    return " / ".join(format(value, form) for value in values)


def main() -> None:
    print(f"Cells are {' / '.join(OURS)} / autoattack. Passes are per example.\n")
    print(
        "| model | threat | broken | only AutoAttack | seconds | times as fast "
        "| forward passes | backward passes | warnings |"
    )
    print("|---" * 9 + "|")
    ratios = []
    for subject in chosen_subjects(__doc__):
        model, x, y = subject.model, subject.x, subject.y
        for suite in ("standard", "fgsm", "torchattacks:FGSM"):  # imports and first calls are not timed
            timed(evaluate, model, x[:4], y[:4], eps=0.01, suite=suite)
        for norm, eps in subject.eps.items():
            runs = [timed(evaluate, model, x, y, norm=norm, eps=eps, suite=s) for s in (*OURS, "autoattack")]
            results, seconds = zip(*runs, strict=True)
            *ours, peer = results
            ratios.append([seconds[-1] / taken for taken in seconds[:-1]])
            cells = [
                subject.name,
                f"{norm} {eps:.3g}",
                _cell(int((~result.robust).sum()) for result in results),
                _cell(int((result.robust & ~peer.robust).sum()) for result in ours),
                f"{_cell(seconds[:-1], '.2f')} / {seconds[-1]:.0f}",
                _cell(ratios[-1]),
                _cell(result.forward_passes / len(x) for result in results),
                _cell(result.backward_passes / len(x) for result in results),
                " ".join(sorted({warning.sign for result in ours for warning in result.warnings})),
            ]
            print("|", " | ".join(cells), "|", flush=True)
    for suite, column in zip(OURS, zip(*ratios, strict=True), strict=True):
        print(f"\n{suite}: geometric mean {geometric_mean(column):.0f}x, least {min(column):.0f}x.")


if __name__ == "__main__":
    main()
