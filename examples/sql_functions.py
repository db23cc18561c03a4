"""Models as functions in a DuckDB connection: python examples/sql_functions.py [MODEL]"""

import json
import sys
from pathlib import Path

import duckdb

import batchgen

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
JOBS = Path(__file__).parents[1] / "jobs"

con = duckdb.connect()
con.execute("CREATE TABLE reviews AS FROM read_csv(?)", [str(JOBS / "data" / "reviews.csv")])

# A job file becomes a function that returns a struct.
batchgen.register(con, "venue", JOBS / "reviews.yaml", settings=[f"model={MODEL}"])
con.sql("SELECT id, v.* FROM (SELECT id, venue(text) AS v FROM reviews WHERE id <= 4)").show()

# Questions that need no job file.
batchgen.register_llm(con, model=MODEL)
schema = {
    "type": "object",
    "properties": {"food": {"type": "string", "maxLength": 20}},
    "required": ["food"],
}
con.sql(
    """
    SELECT id,
           llm_choice(text || ' Was the visit good or bad?', ['good', 'bad']) AS visit,
           llm_bool(text || ' Is this about a pub?') AS pub,
           llm_json(text || ' Which food or drink does it mention?', $schema) ->> 'food' AS food
    FROM (FROM reviews ORDER BY id LIMIT 4)
    """,
    params={"schema": json.dumps(schema)},
).show()
