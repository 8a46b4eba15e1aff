# TF-Top's threshold on dev, over a small base model, for two cores. At 1 it trains on gold replies alone.
out: runs/tf-top-threshold-cpu
data: {name: abcd, limit: {train: 800, dev: 80, test: 64}}
model: distilbert/distilgpt2
base: {epochs: 1, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
candidates: {count: 5, search: beam, share: 0.17}
methods:
  tf_top: {epochs: 1, lr: 1.0e-4, warmup: 0.1, softmax_sample: 4096, threshold: 0.6}
sweep:
  methods.tf_top.threshold: [0.2, 0.6, 1]
evaluate: {split: dev, top_k: 1}
suggest: {models: []}
