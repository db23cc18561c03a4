# One machine with 8 GPUs: four workers, each of which shards the model over two of them.
# This has never run on GPUs. The tests check that the file is a valid job, and run workers and shards on CPUs.
#
#   batchgen run examples/cluster/multi_gpu.yaml
model: Qwen/Qwen3-32B
input: ../../jobs/data/tickets.csv
key: id
prompt: "Which team should take this ticket? {{ text }}"
choices: [billing, delivery, account, bug]
output: out/tickets.parquet
engine: {device: cuda, tensor_parallel: 2}
cluster: {workers: 4}
