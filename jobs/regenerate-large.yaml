# Five scored beams for every turn of a large corpus. Submit it again after new logs arrive, and it does only those.
task: generate
model: s3://BUCKET/runs/support/models/tf
data: {path: s3://BUCKET/logs, shard_size: 512}
out: s3://BUCKET/candidates
candidates: {count: 5, search: beam}
max_bad_share: 0.001
# vLLM is asked for one token at a time in a beam search, so beams are faster on the tree decoder.
compute: {gpus: 64, actors: 32, scorers: 32, engine: tree}
