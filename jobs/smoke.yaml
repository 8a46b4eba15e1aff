# Checks a new cluster in minutes: offrl submit jobs/smoke.yaml --address URL out=s3://BUCKET/smoke compute.gpus=16
# It uses the store from every node, the collective under ZeRO, vLLM, and a weight sync that is checked each round.
out: runs/smoke
data: {name: synthetic, test_share: 0.2, shard_size: 4}
model: distilbert/distilgpt2
base: {epochs: 1, batch: 16}
candidates: {count: 2}
reward: {encoder: FacebookAI/roberta-base}
methods:
  dt: {epochs: 1, batch: 16, lr: 3.0e-4}
  grpo: {rounds: 2, batch: 16, samples: 2, lr: 1.0e-4, continuous: true}
evaluate: {top_k: 1}
compute: {gpus: 1, engine: vllm}
suggest: {models: []}
