# The main job at its smallest on real chats, for two nodes. Every role and both kinds of online method take part.
# offrl submit jobs/experiments/cluster-check.yaml --address URL out=s3://BUCKET/check; add compute.rehearsal=true for CPUs.
out: runs/cluster-check
data: {name: abcd, limit: {train: 64, dev: 4, test: 10}, shard_size: 8}
model: distilbert/distilgpt2
context: {max_new_tokens: 16}
base: {epochs: 1, batch: 8, softmax_sample: 2048}
candidates: {count: 2, search: sample, temperature: 0.7, share: 0.25}
reward: {encoder: FacebookAI/roberta-base}
methods:
  quark: {rounds: 2, batch: 8, lr: 2.0e-4, validate_every: 2, softmax_sample: 2048}
  grpo: {rounds: 2, dialogues: 4, samples: 4, lr: 5.0e-5, continuous: true}
evaluate: {top_k: 1, perplexity: null}
suggest: {models: []}
compute: {gpus: 2, engine: vllm}
