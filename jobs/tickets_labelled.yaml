# yaml-language-server: $schema=../docs/job.schema.json
# Classification that learns from labelled rows. The sample tables are model-written and model-labelled.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: data/tickets.csv
key: id
labels:
  input: data/ticket_labels/   # last month's tickets, and corrections to these
  nearest: 8
system: |-
  Sort each support ticket, as JSON. Say whether the writer is angry, and pick the team:
  billing, delivery, account or bug.
prompt: "{{ text }}"
schema:
  type: object
  properties:
    team: {enum: [billing, delivery, account, bug]}
    angry: {type: boolean}
  required: [team, angry]
confidence: true
output: out/tickets_labelled.parquet
