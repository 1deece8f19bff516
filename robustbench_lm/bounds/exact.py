"""Decide one example in linf with a mixed-integer program (Tjeng et al. 2019), through SciPy's HiGHS."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize, sparse
from torch import Tensor

from robustbench_lm.bounds.forms import Form
from robustbench_lm.bounds.graph import Graph, ReLU, UnsupportedError
from robustbench_lm.bounds.propagation import Enclosure

MOST_UNITS = 20_000
#: The solver's tolerances are 1e-6 and below. It must rule out every margin up to this, with rows scaled to 1.
_MARGIN = 1e-4
#: The solver drops smaller weights unasked, so they are dropped here and allowed for.
_NEGLIGIBLE = 1e-8
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Decision:
    """The solver's answer: a proof (`safe`), a `point` for the referee to check, or neither."""

    safe: bool = False
    point: Tensor | None = None


def check_solvable(graph: Graph) -> None:
    if not all(isinstance(node, ReLU) for node in graph.activations.values()):
        raise UnsupportedError("it covers ReLU nets only, and the model uses softplus")
    units = sum(math.prod(node.shape) for node in (graph.nodes[0], *graph.activations.values()))
    if units > MOST_UNITS:
        raise UnsupportedError(f"it takes up to {MOST_UNITS:,} inputs and ReLUs, and the model has {units:,}")


def decide(known: Enclosure, y: Tensor, target_classes: Tensor, seconds: float) -> Decision:
    """Decide whether any of `target_classes` [R] can reach the logit of `y` [1] in the region of `known`."""
    deadline = time.monotonic() + seconds
    if not all(side.isfinite().all() for side in (*known.low, *known.high)):
        return Decision()
    program, safe = _Program(known), True
    for target_class in target_classes:
        left = deadline - time.monotonic()
        if left <= 0:
            return Decision()
        decision = program.solve(known.margin_rows(y, target_class.view(1, 1)), left)
        if decision.point is not None:
            logits = known.graph(decision.point)[0]
            if logits[target_class] > logits[y[0]]:
                return decision
        safe &= decision.safe
    return Decision(safe)


class _Program:
    """The mixed-integer program of one example, with its variables and rows scaled to 1.

    The solver's tolerances are absolute, and would otherwise mean nothing for very large or small weights.
    """

    def __init__(self, known: Enclosure) -> None:
        self.known = known
        self.low, self.high, self.unit, self.whole = (np.zeros(0) for _ in range(4))
        self.rows: list[tuple[sparse.csr_array, np.ndarray, np.ndarray]] = []
        # For the input and each ReLU, the variable of each unit; -1 for a unit that is always zero.
        self.columns = {0: self._variables(_flat(known.low[0]), _flat(known.high[0]))}
        for place, node in known.graph.activations.items():
            self._add_layer(place, node.source)

    def _variables(self, low: np.ndarray, high: np.ndarray, *, whole: bool = False) -> np.ndarray:
        unit = np.maximum(np.maximum(-low, high), 1e-30)
        self.low, self.high = np.append(self.low, low / unit), np.append(self.high, high / unit)
        self.unit, self.whole = np.append(self.unit, unit), np.append(self.whole, np.full(len(low), whole))
        return np.arange(len(self.low) - len(low), len(self.low))

    def _add_layer(self, place: int, source: int) -> None:
        low, high = _flat(self.known.low[source]), _flat(self.known.high[source])
        alive = np.flatnonzero(high > 0)
        columns = np.full(len(low), -1)
        columns[alive] = self._variables(low[alive], high[alive])
        for start in range(0, len(alive), _ROWS_AT_ONCE):
            units = alive[start : start + _ROWS_AT_ONCE]
            chosen = torch.as_tensor(units, device=self.known.region.x.device)[None]
            form = Form.of_units(chosen, self.known.graph.nodes[source].shape, (1.0,))
            matrix, offset, allowance = self._written_out(source, form)
            self._require(self._terms((columns[units], 1)) - matrix, offset - allowance, offset + allowance)
        either = np.flatnonzero((low < 0) & (high > 0))
        z, low, high, zero = columns[either], low[either], high[either], np.zeros(len(either))
        h, on = self._variables(zero, high), self._variables(zero, zero + 1, whole=True)
        self._require(self._terms((h, 1), (z, -1)), zero, zero + np.inf)
        self._require(self._terms((h, 1), (z, -1), (on, -low)), zero - np.inf, -low)
        self._require(self._terms((h, 1), (on, -high)), zero - np.inf, zero)
        columns[either] = h
        self.columns[place] = columns

    def _terms(self, *terms: tuple[np.ndarray, np.ndarray | int]) -> sparse.csr_array:
        """Row i sums weight[i] times variable[i] over the (variable, weight) terms."""
        count = len(terms[0][0])
        weights = np.concatenate([np.broadcast_to(weight, count) for _, weight in terms]).astype(float)
        places = np.tile(np.arange(count), len(terms)), np.concatenate([column for column, _ in terms])
        return sparse.csr_array((weights, places), shape=(count, len(self.low)))

    def _written_out(self, node: int, form: Form) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
        """Rows over a node as a matrix over the variables, with their offsets and rounding allowances."""
        pulled = self.known.pull(node, form, {0, *self.known.graph.activations})
        matrix = np.zeros((form.weights.shape[2], len(self.low)))
        for place, part in pulled.forms.items():
            columns = self.columns[place]
            matrix[:, columns[columns >= 0]] = part.dense()[0, 0].flatten(1).cpu().numpy()[:, columns >= 0]
        return sparse.csr_array(matrix), _flat(pulled.offset), _flat(pulled.allowance)

    def _scaled(self, matrix: sparse.csr_array) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
        """The rows over the scaled variables, what each was divided by, and the most that it dropped."""
        matrix = sparse.csr_array(matrix.multiply(self.unit[None]))
        size = np.maximum(abs(matrix).max(axis=1).toarray().ravel(), 1e-30)
        matrix = sparse.csr_array(matrix.multiply(1 / size[:, None]))
        small = np.abs(matrix.data) < _NEGLIGIBLE
        dropped = sparse.csr_array((np.abs(matrix.data) * small, matrix.indices, matrix.indptr), matrix.shape)
        slack = dropped.sum(axis=1)
        matrix.data[small] = 0
        matrix.eliminate_zeros()
        return matrix, size, slack

    def _require(self, matrix: sparse.csr_array, low: np.ndarray, high: np.ndarray) -> None:
        if len(low):
            matrix, size, slack = self._scaled(matrix)
            self.rows.append((matrix, low / size - slack, high / size + slack))

    def solve(self, margin: Form, seconds: float) -> Decision:
        """Look for a point at which the one row `margin` is not clearly positive. If there is none, it is safe."""
        matrix, offset, allowance = self._written_out(self.known.graph.output, margin)
        objective, size, slack = self._scaled(matrix)
        rows = [*self.rows, (objective, np.array([-np.inf]), (allowance - offset) / size + slack + _MARGIN)]
        width = len(self.low) + 1  # one more variable, fixed at 1, carries the objective's constant
        blocks = [sparse.csr_array((m.data, m.indices, m.indptr), (m.shape[0], width)) for m, _, _ in rows]
        low, high = (np.concatenate([row[side] for row in rows]) for side in (1, 2))
        result = optimize.milp(
            np.append(objective.toarray(), (offset + allowance) / size),
            integrality=np.append(self.whole, 0),
            bounds=optimize.Bounds(np.append(self.low, 1), np.append(self.high, 1)),
            constraints=optimize.LinearConstraint(sparse.vstack(blocks), low, high),
            # A point whose margin is clearly negative will do; it need not be the least.
            options={"time_limit": seconds, "mip_rel_gap": 100},
        )
        if result.x is None:
            # SciPy gives a malformed program the same status as an infeasible one.
            return Decision(safe=result.status == 2 and "infeasible" in result.message.lower())
        x, inputs = self.known.region.x, self.columns[0]
        return Decision(point=x.new_tensor(result.x[inputs] * self.unit[inputs]).view_as(x))


def _flat(values: Tensor) -> np.ndarray:
    return values.flatten().cpu().numpy()
