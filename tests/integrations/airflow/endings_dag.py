"""One task for each way that a run can end. The test writes the jobs beside this file."""

import os
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG

from batchgen.integrations.airflow import BatchgenOperator

defaults = {"retries": 1, "executable": os.environ["AIRFLOW_VAR_BATCHGEN"]}

with DAG("endings", default_args=defaults) as dag:
    BatchgenOperator(
        task_id="templated",
        job=Path("{{ 'job' }}.yaml"),
        job_params={"note": "{{ ds }} $(date) '; --fresh"},
        settings={"engine.threads": 1, "state": "{{ task.task_id }}-state"},
        output_path="out/{{ ds_nodash }} a.parquet",
        limit=2,
        max_time=timedelta(hours=1),
    )
    BatchgenOperator.partial(task_id="mapped", job="job.yaml", limit=0).expand(
        output_path=["out/mapped.parquet"]
    )
    BatchgenOperator(task_id="wrong_job", job="job.yaml", settings={"max_token": 5})
    BatchgenOperator(task_id="wrong_option", job="job.yaml", limit=-1)
    BatchgenOperator(task_id="no_executable", job="job.yaml", executable="no-such-batchgen")
    BatchgenOperator(task_id="failed_rows", job="job.yaml", settings={"prompt": "{{ '{{ 1 // 0 }}' }}"})
    BatchgenOperator(task_id="out_of_time", job="job.yaml", output_path="out/late.parquet", max_time="0s")
    BatchgenOperator(task_id="timed_out", job="slow.yaml", execution_timeout=timedelta(seconds=3), retries=0)
