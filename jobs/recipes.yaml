# yaml-language-server: $schema=../docs/job.schema.json
# Multi-label tagging: any number of labels, none twice. The sample table is model-written and model-labelled.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: data/recipes.csv
key: id
system: List the allergens that the recipe mentions, as JSON. They are dairy, egg, fish, nuts and wheat.
examples:
  - input: {title: Buttered toast, method: Toast wheat bread and spread it with butter.}
    output: {contains: [wheat, dairy]}
  - input: {title: Baked trout, method: Bake a trout with herbs.}
    output: {contains: [fish]}
  - input: {title: Fruit bowl, method: Chop an apple and a pear.}
    output: {contains: []}
  - input: {title: Pecan bites, method: Bind crushed pecans with an egg and bake them.}
    output: {contains: [nuts, egg]}
prompt: "{{ title }}: {{ method }}"
schema:
  type: object
  properties:
    contains: {type: array, items: {enum: [dairy, egg, fish, nuts, wheat]}, uniqueItems: true}
  required: [contains]
output: out/recipes.csv
