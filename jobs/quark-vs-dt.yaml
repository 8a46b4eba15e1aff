# Is Quark better than DT? Each is tuned on dev with the same number of trials, trained on three seeds, and tested once.
# It took 82 minutes on one core. On a GPU, set data.limit={} candidates.share=1 search.trials=8.
out: runs/quark-vs-dt
data: {name: abcd, limit: {train: 800, dev: 150, test: 250}}
model: distilbert/distilgpt2
base: {epochs: 1, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
candidates: {count: 1, search: beam, share: 0.08, dev_share: 0.25}
methods:
  # One candidate a turn from the base model, and one more of its own before each later round: five in all.
  quark: {rounds: 5, softmax_sample: 4096}
  # As many candidates as Quark ends with, all from the base model.
  dt: {epochs: 5, lr: 3.0e-4, candidates: {count: 5}, softmax_sample: 4096}
search:
  trials: 2
  space:
    quark: &space {lr: [1.0e-4]}
    dt: *space
seeds: [0, 1, 2]
evaluate: {top_k: 1, perplexity: null}
suggest: {models: []}
