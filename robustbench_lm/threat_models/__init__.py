"""The registered threats: what may be done to an input, and how much of it."""

from robustbench_lm.threat_models import blur, digital, l0, noise, norm_balls, patch, rotation, shift
from robustbench_lm.threat_models.base import ThreatModel
from robustbench_lm.threat_models.building import (
    build_threat,
    keyed_threat,
    members_of,
    resolve_threats,
    threat_code,
    threat_name,
)
from robustbench_lm.threat_models.space import Space
