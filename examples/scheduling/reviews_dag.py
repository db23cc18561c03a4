"""Extracts the facts from each day's reviews. Copy this whole folder into Airflow's DAG folder.

Set the Airflow variable `batchgen` to the command's path if it has an environment of its own.
"""

from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG, Asset, task

from batchgen.integrations.airflow import BatchgenOperator

review_facts = Asset("review_facts")  # another DAG can follow this one with schedule=[review_facts]

with DAG("reviews", schedule="@daily", start_date=datetime(2026, 1, 30, tzinfo=UTC)) as dag:
    extract = BatchgenOperator(
        task_id="extract",
        job="daily.yaml",
        # A run that is triggered by hand may have no logical date.
        job_params={"day": "{{ (dag_run.logical_date or dag_run.run_after) | ds }}"},
        executable="{{ var.value.get('batchgen', 'batchgen') }}",
        outlets=[review_facts],
        retries=3,
        retry_delay=timedelta(minutes=1),
    )

    @task
    def announce(summary: dict) -> str:
        return f"{summary['ok']} of {summary['rows']} reviews are ready in {summary['output']}"

    announce(extract.output)
