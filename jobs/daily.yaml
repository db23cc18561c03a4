# yaml-language-server: $schema=../docs/job.schema.json
# A DuckDB query with a date parameter. Each day's rows are merged into one table:
#   batchgen run jobs/daily.yaml --param day=2026-03-03
# The sample table is model-written.
model: HuggingFaceTB/SmolLM2-360M-Instruct
params: {day: 2026-03-02}
input:
  query: SELECT id, received, text FROM 'data/tickets.csv' WHERE received = $day::DATE ORDER BY id
key: id
system: Give each support ticket a subject line of a few words, as JSON.
examples:
  - input: {text: "Hello, I ordered a blue rug but the one in the box is green."}
    output: {subject: Wrong colour of rug}
  - input: {text: "Nothing happens when I press the print button, and I need this today!"}
    output: {subject: Print button not working}
prompt: "{{ text }}"
schema:
  type: object
  properties:
    subject: {type: string, maxLength: 60}
  required: [subject]
output: {database: out/support.duckdb, table: subjects, mode: merge}
