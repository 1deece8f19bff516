"""The calls and waits of `standard` on 1,000 examples, counted on the tests' simulated GPU. It measures no speed."""

import sys
from pathlib import Path
from statistics import median
from unittest.mock import patch

import published
import trained

from robustbench_lm import evaluate
from robustbench_lm.attacks.target import Passes

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))
from pretend_device import GPU, pretend_device

NAME, EXAMPLES = "mnist_gelu", 1000


def main() -> None:
    x, y = (part[:EXAMPLES] for part in published.examples(NAME))
    print("| batch size | robust | calls | median rows | waits |\n" + "|--:" * 5 + "|")
    for size in (256, 4096):
        model = trained.load(NAME)
        with pretend_device() as device, patch.object(Passes, "count_forward") as counted:
            found = evaluate(model.to(GPU), x, y, eps=0.1, batch_size=size)
        rows = [call.args[0] for call in counted.call_args_list]
        print(
            f"| {size} | {found.robust_accuracy[0]:.1%} | {len(rows)} | {median(rows):.0f} | {device.waits} |"
        )


if __name__ == "__main__":
    main()
