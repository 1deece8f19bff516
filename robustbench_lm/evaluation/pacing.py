"""An evaluation against the clock: its progress, a time limit, and an estimate of how long it takes."""

import math
import time
from collections.abc import Callable

from robustbench_lm.attacks.random_models import Expectation
from robustbench_lm.evaluation.blocks import Attacker
from robustbench_lm.evaluation.cascade import is_narrow
from robustbench_lm.evaluation.tally import Tally
from robustbench_lm.threat import LINF

#: Forward passes per example that the shipped suites usually take, for the worst case and for a margin.
_WORST_CASE_PASSES, _MARGIN_PASSES = 40, 80
#: The same for the attack of a threat that is no norm.
_SEARCH_PASSES = 200
#: The same for a search among a table's rows, and the calls that escalating takes where the model has no gradients.
_ROW_SEARCH_PASSES, _ESCALATION_CALLS = 2600, 4000
#: A block is shown as at most so far done, and is overdue once it has taken so much of the work expected.
_NEARLY_DONE, _OVERDUE = 0.9, 1.25
#: More calls than this for each batch, with no progress of a solver, are the search on what it has left open.
_CALLS_AFTER_SOLVING = 50
#: Trial blocks start with so many examples, and grow by this factor.
_FIRST_BLOCK, _GROWTH = 2, 4


class _TimeUpError(BaseException):
    """Stops a block from inside an attack, past every handler of ordinary errors."""


class Pacer:
    """Prepares and drives an `Attacker`. `advance` is told of each fraction of an example that is done.

    It is told 0 while the work goes on for longer than was expected, so that its end cannot be foreseen.
    """

    def __init__(self, attacker: Attacker, advance: Callable[[float], None] | None = None) -> None:
        self.attacker, self.advance = attacker, advance or (lambda _: None)
        self._shown, self._deadline = 0.0, math.inf
        # The probe takes about as long as half an example.
        done, passes = attacker.tally.done, attacker.passes
        passes.watch = lambda _: self._show(min(len(attacker.data), done + min(0.5, passes.forward / 100)))
        attacker.prepare()
        passes.watch = None
        #: Whether only a search among rows can attack it. Such a model's time goes by calls, and not by examples.
        self._by_calls = len(attacker.data.input_shape) == 1 and not attacker.estimators
        self._per_example = self._usual_passes()
        self._per_block = self._usual_calls() * attacker.batch_size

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
            passes = min(self._per_example, self._usual_passes() * max(1, len(attacker.estimators)))
            slope = seconds / size if attacker.solves else per_pass * passes
            if slope * _GROWTH * size > trial_seconds:
                break
            size *= _GROWTH
        if len(trials) > 1:  # which shows what the suite and the model really take, but with much noise
            (few, before), (many, after) = trials[-2:]
            slope = min(max((after - before) / (many - few), 0 if attacker.solves else slope), 3 * slope)
        return (seconds + slope * (usual - size)) * examples / usual

    def _seconds_per_pass(self) -> float:
        """The time of an example's average pass: a backward one follows about every other forward one."""
        attacker = self.attacker
        model = [*attacker.estimators, attacker.target][0]
        model = model.inner if isinstance(model, Expectation) else model
        count = min(attacker.batch_size, len(attacker.probe) ** 2)  # few where the inputs are large
        x = attacker.data.inputs(slice(count)).to(attacker.device)
        began = time.monotonic()
        model.margin_gradient(x, model.logits(x).argmax(1))[1].sum().item()  # which waits for a GPU
        return (time.monotonic() - began) / len(x) / 2

    def _block(self, most: int | None = None) -> float:
        """Attack one block, and return its seconds per example."""
        attacker, passes = self.attacker, self.attacker.passes
        done, size, began = attacker.tally.done, attacker.next_block(most), time.monotonic()
        work, solved = 0.0, 0.0

        def watch(examples: int = 0, share: float = 0.0) -> None:
            nonlocal work, solved
            if time.monotonic() > self._deadline:
                raise _TimeUpError
            work += attacker.batch_size if self._by_calls and examples else examples
            work, solved = (0, solved + share) if share else (work, solved)
            share = solved if attacker.solves else work / (size * self._per_example + self._per_block)
            if share > _OVERDUE or (
                attacker.solves and work > _CALLS_AFTER_SOLVING * (size + attacker.batch_size)
            ):
                self.advance(0)
            self._show(done + size * min(share, 0.99 if attacker.solves else _NEARLY_DONE))

        passes.watch, attacker.on_solved = watch, lambda share: watch(share=share)
        try:
            attacker.attack_block(most)
        finally:
            passes.watch = None
        size = attacker.tally.done - done
        self._per_example, self._per_block = max(1, work / size), 0
        self._show(attacker.tally.done)
        return (time.monotonic() - began) / size

    def _show(self, done: float) -> None:
        if done > self._shown:
            self.advance(done - self._shown)
            self._shown = done

    def _usual_passes(self) -> float:
        """Guess the forward passes per example, until a finished block tells them."""
        protocol = self.attacker.protocol
        searched = _ROW_SEARCH_PASSES * (1 if self._by_calls else protocol.threat(LINF).discrete / 2)
        passes = (_MARGIN_PASSES + searched) * len(protocol.margins)
        for name, threat in self.attacker.threats.items():
            claims = threat.claims(max(protocol.threats[name]))
            passes += _SEARCH_PASSES * threat.searches + (0 if claims is None else len(claims))
        for norm, grid in protocol.budgets.items():
            if protocol.suite.select(norm, "cascade"):
                passes += (_WORST_CASE_PASSES + searched) * len(grid) ** 0.5
            for entry in protocol.suite.select(norm, "compare"):
                counts = (entry.spec.settings.get(name) for name in ("steps", "searches"))
                # An example that broke at one budget is not attacked at the next.
                runs = 1 if entry.minimum_norm else len(grid) ** 0.8
                passes += runs * (1 + math.prod(count for count in counts if isinstance(count, int)))
        model = self.attacker.attacked
        return max(1, passes) * (model.draws if isinstance(model, Expectation) else 1)

    def _usual_calls(self) -> int:
        """Guess the calls that a block takes whatever its size, where the model's time goes by calls."""
        protocol = self.attacker.protocol
        wide = not is_narrow(self.attacker.data.input_shape, protocol)
        escalating = (
            grid for norm, grid in protocol.budgets.items() if protocol.suite.select(norm, "escalation")
        )
        return _ESCALATION_CALLS * sum(map(len, escalating)) if self._by_calls and wide else 0
