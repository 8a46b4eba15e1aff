# The selector of jobs/experiments/selection-cpu.yaml as a ranker of TF's candidates.
# It can reuse=[runs/tf-top-threshold-cpu].
out: runs/selector-ranker-cpu
data: {name: abcd, limit: {train: 800, dev: 80, test: 64}}
model: distilbert/distilgpt2
base: {epochs: 1, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
candidates: {count: 5, search: beam, share: 0.17}
methods:
  tf_top: {epochs: 1, lr: 1.0e-4, warmup: 0.1, softmax_sample: 4096, threshold: 0.6}
selector: {trained: runs/selection-cpu/models/tail_only}
evaluate: {top_k: 1, rankers: [tf]}
suggest: {models: []}
