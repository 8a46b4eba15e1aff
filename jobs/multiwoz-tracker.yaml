# State tracking on two cores: t5-small reads the real test dialogues. To track a model's replies too, give `base` its
# settings and drop `tracker.models`. It downloads MultiWOZ 2.2 unless you give data.path=FOLDER.
out: runs/multiwoz-tracker
data: {name: multiwoz, limit: {train: 1399, dev: 16, test: 50}}
model: distilbert/distilgpt2
base: none
methods: {}
tracker: {model: google-t5/t5-small, epochs: 1, lr: 1.0e-3, warmup: 0.05, batch: 2, rows: 8, length: 288, models: []}
evaluate: {top_k: 1}
suggest: {models: []}
