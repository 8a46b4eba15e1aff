# State tracking on two cores: t5-small reads the real test dialogues, and the same with the base model's replies.
# That model is trained only briefly. It downloads MultiWOZ 2.2 unless you give data.path=FOLDER.
out: runs/multiwoz-tracker
data: {name: multiwoz, limit: {train: 1399, dev: 16, test: 50}}
model: distilbert/distilgpt2
base: {epochs: 1, lr: 1.0e-3, warmup: 0.03, schedule: linear, top_layers: 2, softmax_sample: 2048}
methods: {}
tracker: {model: google-t5/t5-small, epochs: 1, lr: 1.0e-3, warmup: 0.05, batch: 2, rows: 9, length: 288}
evaluate: {top_k: 1}
suggest: {models: []}
