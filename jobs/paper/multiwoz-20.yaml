# Sodhi et al. (2023): distilGPT2 on MultiWOZ 2.2, with candidates for 20% of the dialogues.
# A batch counts dialogues, and is set to hold about as many tokens or rows as the paper's.
out: runs/paper-multiwoz-20
data: {name: multiwoz, shard_size: 256}
model: distilbert/distilgpt2
context: {window: 96, sliding: true, max_new_tokens: 32}
base: {epochs: 10, lr: 1.0e-4, batch: 64, dropout: true}
candidates: {count: 5, search: beam, share: 0.2}
reward: {kind: bertclick, threshold: 0.6, encoder: FacebookAI/roberta-large}
methods:
  tf_all: &offline {epochs: 5, lr: 5.0e-5, warmup: 0, batch: 1, dropout: true}
  tf_top: *offline
  dt: {<<: *offline, gold: true, mark_history: true}
evaluate: {top_k: 5}
compute: {workers: 1}
