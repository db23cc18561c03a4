"""Plans a job file, then runs it: python examples/python_run.py [MODEL]"""

import sys
from pathlib import Path

import batchgen

JOB = Path(__file__).parents[1] / "jobs" / "reviews.yaml"
options = {"output": "out/reviews.parquet", "settings": [f"model={name}" for name in sys.argv[1:]]}

try:
    plan = batchgen.plan(JOB, **options)
    print(f"{plan.rows} rows need {plan.distinct_prompts} prompts.")
    summary = batchgen.run(JOB, max_time="30m", **options)
except batchgen.BatchgenError as error:
    print(error, file=sys.stderr)
    sys.exit(error.exit_code)

print(f"{summary.generated} generated and {summary.reused} reused, in {summary.output}")
sys.exit(summary.exit_code)
