"""Reading runs, drawing them and diagnosing them."""

from .diagnosis import Evidence, diagnose
from .learning import equal_rewards, policy_mismatch, reproduces
from .report import write_report
from .runs import Run, load_run

__all__ = ["Evidence", "Run", "diagnose", "equal_rewards", "load_run", "policy_mismatch", "reproduces", "write_report"]
