"""`batchgen plan`: checks a job, counts its work, and can predict how long it will take."""

from batchgen.tools.forecast.plan import Plan, make_plan

__all__ = ["Plan", "make_plan"]
