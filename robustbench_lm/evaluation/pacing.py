"""An evaluation against the clock: its progress, a time limit, and an estimate of how long it takes."""

import math
import time
from collections.abc import Callable

from robustbench_lm.evaluation.blocks import Attacker, Tally
from robustbench_lm.evaluation.protocol import Protocol

#: Forward passes per example that the shipped suites usually take, for the worst case and for a margin.
_WORST_CASE_PASSES, _MARGIN_PASSES = 40, 80
#: Trial blocks start with so many examples, and grow by this factor.
_FIRST_BLOCK, _GROWTH = 2, 4


class _TimeUpError(BaseException):
    """Stops a block from inside an attack, past every handler of ordinary errors."""


class Pacer:
    """Prepares and drives an `Attacker`. `advance` is told of each fraction of an example that is done."""

    def __init__(self, attacker: Attacker, advance: Callable[[float], None] | None = None) -> None:
        self.attacker, self.advance = attacker, advance or (lambda _: None)
        self._per_example, self._shown, self._deadline = _usual_passes(attacker.protocol), 0.0, math.inf
        # The probe takes about as long as half an example.
        done, passes = attacker.tally.done, attacker.passes
        passes.watch = lambda _: self._show(min(len(attacker.data), done + min(0.5, passes.forward / 100)))
        attacker.prepare()
        passes.watch = None

    def finish(self) -> None:
        """Attack all the examples that are left."""
        self._show(self.attacker.tally.done)
        while self.attacker.left:
            self._block()

    def until(self, deadline: float) -> None:
        """Attack whole examples until `time.monotonic()` would pass `deadline`, and one block in any case.

        Blocks grow as their time becomes known. If all the examples evidently fit, it starts again with the usual
        blocks, so that the result is the one without a limit.
        """
        attacker, total = self.attacker, len(self.attacker.data)
        rate, size = self._block(_FIRST_BLOCK), _FIRST_BLOCK
        self._deadline, first = deadline, attacker.tally
        try:
            while attacker.left:
                seconds = deadline - time.monotonic()
                if rate * total < seconds / 2 and attacker.tally is first:
                    attacker.tally = Tally()
                    self.finish()
                elif size := min(_GROWTH * size, int(0.8 * seconds / rate)):
                    rate = self._block(size)
                else:
                    return
        except _TimeUpError:
            attacker.tally = max(first, attacker.tally, key=lambda tally: tally.done)

    def estimate(self, trial_seconds: float) -> float:
        """Estimate the seconds that `finish` would take, from a few trial blocks. The attacker is of no use after."""
        attacker, size, trials = self.attacker, _FIRST_BLOCK, list[tuple[int, float]]()
        examples = attacker.left
        if not examples:
            return 0.0
        usual, per_pass = attacker.usual_block(examples), self._seconds_per_pass()
        while True:
            size, attacker.tally = min(size, usual), Tally()
            seconds = self._block(size) * size
            if size == usual:
                return seconds * examples / usual
            trials.append((size, seconds))
            # A small block takes far more passes for each example than a large one, in the attacks' least efforts.
            passes = min(self._per_example, _usual_passes(attacker.protocol) * max(1, len(attacker.views)))
            if per_pass * passes * _GROWTH * size > trial_seconds:
                break
            size *= _GROWTH
        slope = per_pass * passes
        if len(trials) > 1:  # which shows what the suite and the model really take, but with much noise
            (few, before), (many, after) = trials[-2:]
            slope = min(max((after - before) / (many - few), slope), 3 * slope)
        return (seconds + slope * (usual - size)) * examples / usual

    def _seconds_per_pass(self) -> float:
        """The time of an example's average pass: a backward one follows about every other forward one."""
        attacker = self.attacker
        model = [*attacker.views, attacker.target][0]
        count = min(attacker.batch_size, len(attacker.probe) ** 2)  # few where the inputs are large
        x = attacker.data.inputs(slice(count)).to(attacker.device)
        began = time.monotonic()
        model.margin_gradient(x, model.logits(x).argmax(1))[1].sum().item()  # which waits for a GPU
        return (time.monotonic() - began) / len(x) / 2

    def _block(self, most: int | None = None) -> float:
        """Attack one block, and return its seconds per example."""
        attacker, passes = self.attacker, self.attacker.passes
        done, before, began = attacker.tally.done, passes.forward, time.monotonic()
        size = attacker.next_block(most)

        def watch(_examples: int) -> None:
            if time.monotonic() > self._deadline:
                raise _TimeUpError
            # A block that takes longer than expected slows down, and never seems finished.
            share = (passes.forward - before) / (size * self._per_example)
            self._show(done + size * (share if share < 0.7 else 0.9 - 0.04 / (share - 0.5)))

        passes.watch = watch
        try:
            attacker.attack_block(most)
        finally:
            passes.watch = None
        size = attacker.tally.done - done
        self._per_example = (passes.forward - before) / size
        self._show(attacker.tally.done)
        return (time.monotonic() - began) / size

    def _show(self, done: float) -> None:
        if done > self._shown:
            self.advance(done - self._shown)
            self._shown = done


def _usual_passes(protocol: Protocol) -> float:
    """Guess the forward passes per example, until a finished block tells them."""
    passes: float = _MARGIN_PASSES * len(protocol.margins)
    for norm, grid in protocol.threats.items():
        passes += _WORST_CASE_PASSES * bool(protocol.suite.select(norm, "cascade")) * len(grid) ** 0.5
        for entry in protocol.suite.select(norm, "compare"):
            counts = (entry.spec.settings.get(name) for name in ("steps", "searches"))
            # An example that broke at one budget is not attacked at the next.
            runs = 1 if entry.minimum_norm else len(grid) ** 0.8
            passes += runs * (1 + math.prod(count for count in counts if isinstance(count, int)))
    return max(1, passes)
