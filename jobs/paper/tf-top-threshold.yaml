# Sodhi et al. (2023): TF-Top's threshold, from every candidate to gold alone. It can reuse=[runs/paper-abcd-80].
out: runs/paper-tf-top-threshold
data: {name: abcd, shard_size: 256}
model: distilbert/distilgpt2
context: {window: 96, sliding: true, max_new_tokens: 32}
base: {epochs: 10, lr: 1.0e-4, batch: 64, dropout: true}
candidates: {count: 5, search: beam, share: 0.8}
methods:
  tf_top: {epochs: 5, lr: 5.0e-5, warmup: 0, batch: 1, dropout: true, threshold: 0.6}
sweep:
  methods.tf_top.threshold: [0, 0.2, 0.4, 0.6, 0.8, 1]
evaluate: {top_k: 1}
suggest: {models: []}
compute: {workers: 1}
