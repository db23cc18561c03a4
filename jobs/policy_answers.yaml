# yaml-language-server: $schema=../docs/job.schema.json
# Questions on shared documents: each document is computed once for all the rows that ask about it.
# The sample tables are model-written and model-labelled.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input:
  query: SELECT * FROM 'data/policy_questions.csv' JOIN 'data/policies.csv' USING (policy) ORDER BY id
key: id
keep: [id, policy, question, gold_answer]
system: Answer the question with a few words copied from the document, as JSON.
examples:
  - input: {document: "The pool opens at 7 am. Towels cost 2 euros to hire.", question: "When does the pool open?"}
    output: {answer: 7 am}
  - input: {document: "Bikes go in the rear carriage. Dogs travel free.", question: "Where do bikes go?"}
    output: {answer: the rear carriage}
prompt: "{{ fields(question, document) }}"  # the document will come first, since more rows share it
schema:
  type: object
  properties:
    answer: {type: string, maxLength: 80}
  required: [answer]
output: out/policy_answers.jsonl
