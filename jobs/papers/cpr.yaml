# The experiments of CPR's paper: plain encoders with no item bias, selected on validation rows in which every item is
# about equally likely. `python -m benchmarks.papers` runs each method as a variant of this job.
input: data/ratings.parquet
output: out/papers-cpr
preset: paper
engine: local
device: cpu
split:
  kind: balanced
model:
  encoder: mf
  init: 0.05
  negative_slope: 1
loss:
  l2: 0
train:
  batch_size: 32768
  learning_rate: 0.03
  max_steps: 120
  min_steps: 60
  validate_every: 30
  patience: 1
  validation_users: 1000
  threads: 1
evaluation:
  max_users: 3000
checks:
  min_popularity_ratio: null
