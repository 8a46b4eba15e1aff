# Every way to fit a long dialogue into a selector, on two cores. It downloads ABCD unless you give data.path=FOLDER.
# Only attention pooling, which has weights of its own, is trained apart. All the others share tail_only's model.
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
  attention_pool: {kind: hierarchical, pool: attention, windows: 4}
  combined: {windows: 4}
  strides: {windows: 4}
