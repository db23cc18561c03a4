# For Airflow: one output for each day's file. All the days share their stored answers.
# The sample reviews are model-written.
model: HuggingFaceTB/SmolLM2-360M-Instruct
params: {day: 2026-01-31}
input: incoming/{{ params.day }}.csv
key: id
system: Extract the facts from the review as JSON. The kind is pub, cafe, restaurant or bakery.
examples:
  - input: {text: "The Old Oak is a cosy pub with good food. We loved it."}
    output: {venue: The Old Oak, kind: pub, liked: true}
  - input: {text: "Slow service and a tough steak. I cannot recommend Marlowe as a restaurant."}
    output: {venue: Marlowe, kind: restaurant, liked: false}
prompt: "{{ text }}"
schema: review.schema.yaml
output: out/days/{{ params.day }}.parquet
