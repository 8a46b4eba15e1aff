# The whole job on a small synthetic corpus, with real pretrained models.
out: runs/demo
data: {name: synthetic, dev_share: 0.1, test_share: 0.2}
model: distilbert/distilgpt2
base: {epochs: 2, lr: 5.0e-4, softmax_sample: 2048}
candidates: {count: 5, search: beam, share: 0.4}
reward: {kind: bertclick, threshold: 0.6, encoder: FacebookAI/roberta-large}
methods:
  tf_all: {epochs: 1, softmax_sample: 2048}
  tf_top: {epochs: 1, softmax_sample: 2048}
  dt: {epochs: 2, lr: 3.0e-4, softmax_sample: 2048}
evaluate: {top_k: 3}
suggest: {models: [dt]}
