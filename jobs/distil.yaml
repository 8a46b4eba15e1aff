# From a prompted teacher to a small model that can be served, with the teacher as a row of the report.
# Sized for two cores. For a real teacher, set teacher.model, and teacher.endpoint if it is behind a URL.
out: runs/distil
data: {name: abcd, limit: {train: 800, dev: 150, test: 32}}
teacher:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  system: You are a support agent for an online clothing shop. Write your next message, in one short sentence.
  context: {window: 512, max_new_tokens: 40}
  # For training chats it sees what the agent wrote, and is asked for a better reply.
  improve: true
candidates: {count: 2, temperature: 0.7, share: 0.03}
model: distilbert/distilgpt2
base: {epochs: 1, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
methods:
  # Learns the agents' replies, and those of the teacher's that the reward passes.
  student: {kind: tf_top}
evaluate: {top_k: 1, perplexity: null}
suggest: {models: []}
