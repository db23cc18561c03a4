# yaml-language-server: $schema=../docs/job.schema.json
# Extraction: typed facts from short reviews. The sample table is model-written.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: data/reviews.csv
key: id
system: Extract the facts from the review as JSON. The kind is pub, cafe, restaurant or bakery.
examples:
  - input: {text: "The Old Oak is a cosy pub with good food. We loved it."}
    output: {venue: The Old Oak, kind: pub, liked: true}
  - input: {text: "Slow service and a tough steak. I cannot recommend Marlowe as a restaurant."}
    output: {venue: Marlowe, kind: restaurant, liked: false}
prompt: "{{ text }}"
schema:
  type: object
  properties:
    venue: {type: string, maxLength: 40}
    kind: {enum: [pub, cafe, restaurant, bakery]}
    liked: {type: boolean}
  required: [venue, kind, liked]
output: out/reviews.parquet
