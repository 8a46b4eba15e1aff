# Sodhi et al. (2023): the share of dialogues that get candidates. It can reuse=[runs/paper-abcd-80].
out: runs/paper-data-share
data: {name: abcd, shard_size: 256}
model: distilbert/distilgpt2
context: {window: 96, sliding: true, max_new_tokens: 32}
base: {epochs: 10, lr: 1.0e-4, batch: 64, dropout: true}
candidates: {count: 5, search: beam, share: 0.8}
methods:
  tf_top: {epochs: 5, lr: 5.0e-5, warmup: 0, batch: 1, dropout: true}
  dt: {epochs: 5, lr: 5.0e-5, warmup: 0, batch: 1, dropout: true, gold: true, mark_history: true}
sweep:
  candidates.share: [0.1, 0.2, 0.4, 0.6, 0.8]
evaluate: {top_k: 1}
suggest: {models: []}
compute: {workers: 1}
