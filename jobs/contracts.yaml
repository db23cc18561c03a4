# yaml-language-server: $schema=../docs/job.schema.json
# A folder of PDFs becomes a table of exact quotes, with their offsets. It needs batchgen[documents].
# The sample contracts are model-written; data/write_contracts.py writes them.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: {path: data/contracts/, format: documents}
key: path
split: {column: text, tokens: 1500, overlap: 100}
prompt: "{{ text }}\n\nWhich company is the supplier, and how much is the fee?"
schema:
  type: object
  properties:
    supplier: {type: string, x-quote: text, maxLength: 60, description: The company's name.}
    fee: {type: string, x-quote: text, maxLength: 40, description: The amount and its currency.}
  required: [supplier, fee]
output: out/contracts.parquet
