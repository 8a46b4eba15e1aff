# State tracking on two cores, as the paper does it: t5-small is asked for one slot at a time.
# It downloads MultiWOZ 2.2 unless you give data.path=FOLDER.
out: runs/multiwoz-tracker
data: {name: multiwoz, limit: {train: 1399, dev: 24, test: 50}}
model: distilbert/distilgpt2
base: {epochs: 1, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
methods: {}
tracker: {model: google-t5/t5-small, epochs: 1, lr: 1.0e-3, warmup: 0.05, batch: 2, rows: 4, length: 208, models: []}
evaluate: {top_k: 1}
suggest: {models: []}
