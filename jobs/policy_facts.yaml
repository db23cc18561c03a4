# yaml-language-server: $schema=../docs/job.schema.json
# The same questions for every document. Each is stored on its own, so adding one redoes no other.
# The sample table is model-written.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: data/policies.csv
key: policy
prompt: "{{ document }}"
questions:
  subject:
    prompt: What is this text about?
    choices: [shopping, travel, books]
  limit:
    prompt: Give one time limit from this text.
    schema:
      type: object
      properties:
        number: {type: integer, minimum: 1, maximum: 365}
        unit: {enum: [hours, days, weeks]}
      required: [number, unit]
output: out/policy_facts.parquet
