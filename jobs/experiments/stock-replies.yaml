# The whole model learns one stock reply for each turn that has one.
# Its replies vary little, and it did not help on MultiWOZ. See docs/results.md.
out: runs/stock-replies
data: {name: abcd, limit: {train: 1604, dev: 150, test: 250}}
model: distilbert/distilgpt2
base: {epochs: 2, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
candidates: {search: logs, count: 1}
methods:
  stock: {kind: tf_top, gold: false, epochs: 1, lr: 2.0e-4, warmup: 0.05, schedule: linear, softmax_sample: 4096}
evaluate: {top_k: 1, perplexity: null}
suggest: {models: []}
