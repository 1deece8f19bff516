"""Prove radii within which a prediction cannot change."""

from robustbench_lm.bounds.graph import Graph, UnsupportedError
from robustbench_lm.bounds.prover import Effort, Prover
from robustbench_lm.bounds.region import Region
from robustbench_lm.bounds.tracing import trace
