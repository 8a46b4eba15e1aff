# The whole job on a small synthetic corpus, with real pretrained models.
out: runs/demo
data: {name: synthetic, dialogues: 1400, dev_share: 0.1, test_share: 0.2, limit: {train: 97, dev: 14, test: 200}}
model: distilbert/distilgpt2
base: {epochs: 2, lr: 5.0e-4, softmax_sample: 2048}
candidates: {count: 5, search: beam, share: 0.4}
reward: {kind: bertclick, threshold: 0.6, encoder: FacebookAI/roberta-large}
methods:
  tf_top: {softmax_sample: 2048}
  dt: {softmax_sample: 2048}
  click: {epochs: 2, softmax_sample: 2048}
evaluate: {top_k: 3, typing: [click]}
suggest: {models: [dt, click]}
