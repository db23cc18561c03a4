# yaml-language-server: $schema=../docs/job.schema.json
# Nested extraction: a list of structs, a struct and a date. The sample table is model-written and model-labelled.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: data/orders.jsonl
key: id
system: Extract the order from the email as JSON. Use null when there is no due date.
examples:
  - input: {email: "Send 5 brooms and 7 buckets to Ghent by 3 February 2026."}
    output:
      items: [{product: brooms, quantity: 5}, {product: buckets, quantity: 7}]
      shipping: {city: Ghent, express: false}
      due: 2026-02-03
  - input: {email: "Our Turin branch needs 40 folders by express, whenever you have them."}
    output:
      items: [{product: folders, quantity: 40}]
      shipping: {city: Turin, express: true}
      due: null
prompt: "{{ email }}"
schema:
  type: object
  properties:
    items:
      type: array
      minItems: 1
      maxItems: 5
      items:
        type: object
        properties:
          product: {type: string, maxLength: 30}
          quantity: {type: integer, minimum: 1, maximum: 10000}
        required: [product, quantity]
    shipping:
      type: object
      properties:
        city: {type: string, maxLength: 30}
        express: {type: boolean}
      required: [city, express]
    due: {type: [string, "null"], format: date}
  required: [items, shipping, due]
output: out/orders.parquet
