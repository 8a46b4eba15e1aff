# Quark against DT, sized for two cores. Add reuse=[runs/abcd-cpu] to share that job's base model and candidates,
# and seeds=[0,1,2] for the spread over seeds.
out: runs/quark-vs-dt
data: {name: abcd, limit: {train: 1604, dev: 150, test: 250}}
model: distilbert/distilgpt2
base: {epochs: 2, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
candidates: {count: 1, search: beam, share: 0.2}
methods:
  # One candidate a turn from the base model, then two more of its own before each later round: five in all.
  quark:
    <<: &training {lr: 3.0e-4, warmup: 0.05, top_layers: 2, mark_history: true, softmax_sample: 4096}
    rounds: 3
    collect: {count: 2}
  # Quark's first candidate alone.
  dt: {<<: *training, epochs: 3, select: reward}
  # As many candidates as Quark ends with, all from the base model.
  dt_equal: {<<: *training, kind: dt, epochs: 3, select: reward, candidates: {count: 5}}
evaluate: {top_k: 1}
suggest: {models: []}
