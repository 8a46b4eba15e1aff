# Attention pooling, trained briefly from the model of jobs/experiments/selection-cpu.yaml and tested on the same groups.
task: select
out: runs/selection-attention-cpu
data: {name: abcd, limit: {train: 64, dev: 4, test: 64}}
model: runs/selection-cpu/models/tail_only
length: 96
training: {epochs: 1, lr: 5.0e-5, batch: 2, dropout: false}
methods:
  attention_pool: {kind: hierarchical, pool: attention, windows: 4}
