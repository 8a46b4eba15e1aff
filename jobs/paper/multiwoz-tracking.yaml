# Sodhi et al. (2023): state tracking on each model's replies. It can reuse=[runs/paper-multiwoz-80].
out: runs/paper-multiwoz-tracking
data: {name: multiwoz, shard_size: 256}
model: distilbert/distilgpt2
context: {window: 96, sliding: true, max_new_tokens: 32}
base: {epochs: 10, lr: 1.0e-4, batch: 64, dropout: true}
candidates: {count: 5, search: beam, share: 0.8}
methods:
  tf_top: {epochs: 5, lr: 5.0e-5, warmup: 0, batch: 1, dropout: true}
tracker: {model: google-t5/t5-base, epochs: 3, lr: 5.0e-5, batch: 1, dropout: true}
evaluate: {top_k: 1}
suggest: {models: []}
compute: {workers: 1}
