# For cron: one table of all the reviews so far. Each night the model sees only those that are new or changed.
# The sample reviews are model-written.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: incoming/*.csv
key: id
system: Extract the facts from the review as JSON. The kind is pub, cafe, restaurant or bakery.
examples:
  - input: {text: "The Old Oak is a cosy pub with good food. We loved it."}
    output: {venue: The Old Oak, kind: pub, liked: true}
  - input: {text: "Slow service and a tough steak. I cannot recommend Marlowe as a restaurant."}
    output: {venue: Marlowe, kind: restaurant, liked: false}
prompt: "{{ text }}"
schema: review.schema.yaml
output: out/reviews.parquet
