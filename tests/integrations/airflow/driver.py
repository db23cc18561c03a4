"""Runs one DAG file with `dag.test()`, in Airflow's own environment, and records what Airflow then knows."""

import json
import runpy
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

from airflow.models.asset import AssetEvent
from airflow.models.xcom import XComModel
from airflow.utils.db import initdb
from airflow.utils.session import create_session
from sqlalchemy import select

from batchgen.integrations.airflow import BatchgenOperator

dag_file, report = sys.argv[1:]
retried = []


def note_retry(context):
    task = context["ti"]
    summary = task.xcom_pull(task_ids=task.task_id)
    retried.append({"task": task.task_id, "error": str(context.get("exception")), "summary": summary})


initdb()
dag = runpy.run_path(dag_file)["dag"]
for task in dag.tasks:
    if isinstance(task, BatchgenOperator):
        task.retry_delay, task.on_retry_callback = timedelta(0), [note_retry]
run = dag.test(logical_date=datetime(2026, 1, 31, tzinfo=UTC))

with create_session() as session:

    def name(row):
        return row.task_id if row.map_index < 0 else f"{row.task_id}[{row.map_index}]"

    found = {
        "tasks": {
            name(each): [each.state, each.try_number] for each in run.get_task_instances(session=session)
        },
        "xcom": {
            name(each): each.value
            for each in session.scalars(select(XComModel).where(XComModel.key == "return_value"))
        },
        "events": [
            {"task": each.source_task_id, "uri": each.asset.uri, "extra": each.extra}
            | {"aliases": [alias.name for alias in each.source_aliases]}
            for each in session.scalars(select(AssetEvent))
        ],
        "retried": retried,
    }
Path(report).write_text(json.dumps(found, indent=1))
