"""Past one machine, on Ray. Only `load` and `StageLost` are public."""

from npgpt.cluster.loader import load
from npgpt.cluster.pipeline import StageLost

__all__ = ["StageLost", "load"]
