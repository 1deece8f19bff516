"""The two commands that make a run folder: `run` for a benchmark, and `assess` for one given model."""

from robustbench_lm.runner.assessment import assess
from robustbench_lm.runner.benchmark import ShardResult, run, run_shard
from robustbench_lm.runner.looking_ahead import Outlook, needed_keys, outlook
from robustbench_lm.runner.subject import Assessment

__all__ = ["Assessment", "Outlook", "ShardResult", "assess", "needed_keys", "outlook", "run", "run_shard"]
