"""`standard` against the `autoattack` suite: examples broken, time, and passes through the model."""

from statistics import geometric_mean

from subjects import chosen_subjects, timed

from robustbench_lm import evaluate


def main() -> None:
    print(
        "| model | threat | broken, ours / AutoAttack | only AutoAttack | seconds | faster "
        "| forward passes | backward passes | warnings |"
    )
    print("|---" * 9 + "|")
    ratios = []
    for subject in chosen_subjects(__doc__):
        model, x, y = subject.model, subject.x, subject.y
        for suite in ("standard", "torchattacks:FGSM"):  # imports and first calls are not timed
            timed(evaluate, model, x[:4], y[:4], eps=0.01, suite=suite)
        for norm, eps in subject.eps.items():
            ours, fast = timed(evaluate, model, x, y, norm=norm, eps=eps)
            peer, slow = timed(evaluate, model, x, y, norm=norm, eps=eps, suite="autoattack")
            ratios.append(slow / fast)
            cells = [
                subject.name,
                f"{norm} {eps:.3g}",
                f"{int((~ours.robust).sum())} / {int((~peer.robust).sum())}",
                int((ours.robust & ~peer.robust).sum()),
                f"{fast:.2f} / {slow:.0f}",
                f"{slow / fast:.0f}x",
                f"{ours.forward_passes / len(x):.0f} / {peer.forward_passes / len(x):.0f}",
                f"{ours.backward_passes / len(x):.0f} / {peer.backward_passes / len(x):.0f}",
                " ".join(warning.sign for warning in ours.warnings),
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    print(
        f"\nGeometric mean {geometric_mean(ratios):.0f}x, least {min(ratios):.0f}x. Passes are per example."
    )


if __name__ == "__main__":
    main()
