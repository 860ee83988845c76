# Teaches a small vision-language model to name the ten kinds of Fashion-MNIST, on 2 CPU cores.
# examples/fashion_mnist.py writes the files to give as data.train and data.eval. docs/recipes.md says what is learned.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_kwargs: {do_image_splitting: false, size: {longest_edge: 512}}  # one tile of 64 tokens, and not 17
data:
  train: train.jsonl
  eval: test.jsonl
  prompt_template: "<image>Which is it: T-shirt, trousers, pullover, dress, coat, sandal, shirt, sneaker, bag or boot?"
rewards:
  - name: regex
    pattern: (?:an? )?(T-shirt|trousers|pullover|dress|coat|sandal|shirt|sneaker|bag|boot)\.?
    full_match: true
    compare: true
    ignore_case: true
rollout:
  group_size: 8
  max_new_tokens: 6
train:
  steps: 12
  prompts_per_step: 8
  learning_rate: 2e-5
  schedule: linear
eval:
  every: 0  # only before and after
  temperature: 0
