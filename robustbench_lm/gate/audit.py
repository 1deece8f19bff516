"""The audit warnings that a run has and its baseline does not."""

from dataclasses import dataclass

from robustbench_lm.gate.trials import describe, key_of
from robustbench_lm.runfolder import Manifest
from robustbench_lm.tables import UNPROVED

# The attacks are blind, and mending that comes before any verdict.
_MASKING = {"masked-gradients", "zero-gradients"}
# The worst case attacks the logits beneath a softmax, and certified figures are not gated.
_HARMLESS = {"probability-output", *UNPROVED}


@dataclass(frozen=True)
class NewWarnings:
    """Sentences, by what they do to the check.

    `masking` stops it. `flattering` stops a pass but lets a regression stand, since the true figures can
    only be lower; any sign not known to be harmless is here. `harmless` is only noted.
    """

    masking: list[str]
    flattering: list[str]
    harmless: list[str]


def new_warnings(baseline: Manifest, run: Manifest) -> NewWarnings:
    """A sign is new if no seed of the baseline has it in the same cell, method and norm."""
    seen = {(key_of(old, baseline.kind)[0], old["sign"], old.get("norm")) for old in baseline.warnings}
    found = NewWarnings([], [], [])
    for warning in run.warnings:
        (group, seed), sign = key_of(warning, run.kind), warning["sign"]
        if (group, sign, warning.get("norm")) not in seen:
            seen.add((group, sign, warning.get("norm")))
            sentence = f"In the run, {describe(group, seed)} has a new {sign} warning: {warning['message']}"
            if sign in _MASKING:
                found.masking.append(sentence)
            else:
                (found.harmless if sign in _HARMLESS else found.flattering).append(sentence)
    return found
