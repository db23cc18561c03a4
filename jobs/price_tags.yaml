# yaml-language-server: $schema=../docs/job.schema.json
# Pictures become typed columns. The sample tags are model-written; data/write_price_tags.py draws them.
model: HuggingFaceTB/SmolVLM-256M-Instruct
input: data/price_tags/tags.csv
key: photo
prompt: "{{ image(photo, size=512) }}Which product is on this tag, and what is its price?"
schema:
  type: object
  properties:
    product: {type: string, maxLength: 30}
    price: {type: integer, minimum: 0, maximum: 999}
  required: [product, price]
output: out/price_tags.parquet
