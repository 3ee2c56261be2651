# The experiments of MCCR's paper, on a schedule that one core can afford: fewer, larger and bolder steps than the
# preset's. `python -m benchmarks.papers` runs each method as a variant of this job.
input: data/ratings.parquet
output: out/papers-mccr
preset: paper
engine: local
device: cpu
loss:
  criteria_targets: 512 # also the most targets whose nodes the contrastive loss compares
train:
  batch_size: 16384
  learning_rate: 0.01
  max_steps: 200
  min_steps: 60
  validate_every: 20
  patience: 2
  validation_users: 2000
  threads: 1
checks:
  min_popularity_ratio: null
