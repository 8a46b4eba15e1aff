# DT on logged outcomes alone, with no generated candidates. Give your feedback log as data.path.
out: runs/feedback-small
data: {path: feedback, limit: {train: 64, dev: 8, test: 12}}
base: {epochs: 1, softmax_sample: 2048}
candidates: {count: 0}
reward: {encoder: FacebookAI/roberta-base}
methods:
  dt: {epochs: 1, softmax_sample: 2048}
evaluate: {top_k: 1}
suggest: {models: []}
