# yaml-language-server: $schema=../docs/job.schema.json
# A cascade: the model answers samples, and its student answers the rest. docs/cascades.md explains it.
# The query makes 3,200 requests out of model-written phrases, since a small table would teach no student.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input:
  query: |
    SELECT opening || request || closing AS text
    FROM unnest(['', 'Hi, ', 'Hello, ', 'Good morning, ', 'Quick one: ', 'Sorry, but ', 'Dear team, ',
                 'Once again, ', 'Help, ', 'Since Monday, ']) AS a(opening),
         unnest(['I was charged twice', 'my invoice shows the wrong total', 'the refund never reached my card',
                 'the price went up without notice', 'my payment was declined', 'I need a receipt for my payment',
                 'a fee appeared on my bill', 'the discount is missing from my invoice',
                 'my parcel is late', 'the courier left my box in the rain', 'the package went to another street',
                 'tracking shows no movement', 'half of my shipment is missing', 'the driver never rang the bell',
                 'my order is stuck at the depot', 'nobody delivered my parcel',
                 'I cannot log in', 'my password reset link expired', 'my profile has the wrong email',
                 'I am locked out of my account', 'my username was changed', 'the login code never comes',
                 'I want to close my account', 'I forgot my password',
                 'the app crashes at start', 'the page goes blank', 'the search button does nothing',
                 'I get error 500', 'the screen freezes', 'images fail to load',
                 'the menu flickers', 'the site shows an error']) AS b(request),
         unnest(['.', '!', '. Thanks.', '. Please help.', '. What now?', '. Can you look?', '. Regards, Sam',
                 '. It is urgent.', '. No rush.', '. Any idea why?']) AS c(closing)
    ORDER BY md5(text)
system: |-
  Pick the team for each support request:
  billing: payments, invoices, prices and refunds
  delivery: parcels, couriers and shipping
  account: logins, passwords and profiles
  bug: errors and crashes in the app or on the site
examples:
  - {input: {text: "Which cards can I pay with?"}, output: billing}
  - {input: {text: "The screen goes white whenever I save."}, output: bug}
  - {input: {text: "How do I change my password?"}, output: account}
  - {input: {text: "When will the courier bring my order?"}, output: delivery}
prompt: "{{ text }}"
choices: [billing, delivery, account, bug]
cascade: {agreement: 0.95}
output: out/cascade.parquet
