# The ways to fit a long dialogue into a selector, on two cores. It downloads ABCD unless you give data.path=FOLDER.
# All share tail_only's model. Attention pooling has weights of its own, so it is in selection-attention-cpu.yaml.
task: select
out: runs/selection-cpu
data: {name: abcd, limit: {train: 600, dev: 32, test: 64}}
model: sentence-transformers/all-MiniLM-L6-v2
length: 96
training: {epochs: 1, lr: 1.5e-4, batch: 2, dropout: false}
methods:
  tail_only: {}
  head_only: {trained_as: tail_only}
  hybrid: {trained_as: tail_only}
  longest_first: {trained_as: tail_only}
  speaker_aware: {trained_as: tail_only}
  mean_pool: {kind: hierarchical, pool: mean, windows: 4, trained_as: tail_only}
  max_pool: {kind: hierarchical, pool: max, windows: 4, trained_as: tail_only}
  combined: {windows: 4}
  strides: {windows: 4}
