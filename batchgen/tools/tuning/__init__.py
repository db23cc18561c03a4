"""`batchgen tune`: trains a LoRA adapter on a job's labels."""

from batchgen.tools.tuning.recipe import TuningOptions
from batchgen.tools.tuning.result import Tuning
from batchgen.tools.tuning.tuner import tune_job

__all__ = ["Tuning", "TuningOptions", "tune_job"]
