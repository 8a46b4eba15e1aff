# A check that takes minutes, on MultiWOZ 2.2's native files. It is too small to compare methods.
out: runs/multiwoz-small
data: {name: multiwoz, limit: {train: 64, dev: 8, test: 12}}
base: {epochs: 1, softmax_sample: 2048}
candidates: {count: 2, share: 0.125}
reward: {encoder: FacebookAI/roberta-base}
methods:
  tf_top: {epochs: 1, softmax_sample: 2048}
  dt: {epochs: 1, softmax_sample: 2048}
evaluate: {top_k: 1}
suggest: {models: []}
