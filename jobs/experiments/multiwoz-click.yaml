# The click method where replies often carry facts, at a size that suits one core. See docs/results.md.
out: runs/multiwoz-click
data: {name: multiwoz, limit: {train: 600, dev: 48, test: 200}}
model: distilbert/distilgpt2
base: {epochs: 1, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
candidates: {count: 2, search: beam, share: 0.1}
methods:
  click: {top_layers: 1, softmax_sample: 4096}
evaluate: {top_k: 1, perplexity: null}
suggest: {models: []}
