# yaml-language-server: $schema=../docs/job.schema.json
# Classification, with confidence. The sample table is model-written and model-labelled.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: data/tickets.csv
key: id
system: |-
  Sort each support ticket, as JSON. Say whether the writer is angry, and pick the team:
  billing: payments, invoices, prices and refunds
  delivery: parcels, couriers and shipping
  account: logins, passwords and profiles
  bug: errors and crashes in the app or on the site
examples:
  - input: {text: "Which payment methods can I use for the invoice?"}
    output: {team: billing, angry: false}
  - input: {text: "The screen goes white whenever I save. I hate this awful app!"}
    output: {team: bug, angry: true}
  - input: {text: "I cannot log in to my profile."}
    output: {team: account, angry: false}
  - input: {text: "My package is a month late. You should be ashamed."}
    output: {team: delivery, angry: true}
  - input: {text: "A button on the settings page shows an error."}
    output: {team: bug, angry: false}
  - input: {text: "You overcharged me and I am livid."}
    output: {team: billing, angry: true}
  - input: {text: "When will the courier bring my order?"}
    output: {team: delivery, angry: false}
prompt: "{{ text }}"
schema:
  type: object
  properties:
    team: {enum: [billing, delivery, account, bug]}
    angry: {type: boolean}
  required: [team, angry]
confidence: true
output: out/tickets.parquet
