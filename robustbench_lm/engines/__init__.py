"""Where jobs run: in this process, or in worker processes."""

from robustbench_lm.engines.devices import default_workers, find_devices
from robustbench_lm.engines.jobs import Job, Setup
from robustbench_lm.engines.local import LocalEngine

__all__ = ["Job", "LocalEngine", "Setup", "default_workers", "find_devices"]
