# Sodhi et al. (2023): the weight of ILQL's regulariser. It can reuse=[runs/paper-abcd-80].
out: runs/paper-ilql-alpha
data: {name: abcd, shard_size: 256}
model: distilbert/distilgpt2
context: {window: 96, sliding: true, max_new_tokens: 32}
base: {epochs: 10, lr: 1.0e-4, batch: 64, dropout: true}
candidates: {count: 5, search: beam, share: 0.8}
methods:
  ilql: {epochs: 5, lr: 1.0e-4, warmup: 0, batch: 1, dropout: true, gold: true,
    gamma: 0.99, alpha: 0.05, eta: 1, polyak: 0.005, rank_by: v}
sweep:
  methods.ilql.alpha: [0.001, 0.005, 0.05, 0.5, 5]
evaluate: {top_k: 1, rankers: [ilql]}
suggest: {models: []}
compute: {workers: 1}
