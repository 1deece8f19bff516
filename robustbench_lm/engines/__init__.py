"""Where jobs run: in this process, in worker processes, or on a Dask cluster.

Importing this package does not load torch, because a Dask scheduler and its workers import it too.
"""

from robustbench_lm.engines.cluster import ClusterEngine
from robustbench_lm.engines.devices import check_device_name, default_workers, find_devices, keep_freed_memory
from robustbench_lm.engines.dispatch import Engine, dispatch
from robustbench_lm.engines.jobs import Job, Setup
from robustbench_lm.engines.local import InProcessEngine, LocalEngine
from robustbench_lm.engines.placement import Placement, Shard
