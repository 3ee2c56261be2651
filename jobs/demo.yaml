# A short run on synthetic ratings:
#   mccr synth out/made-up-ratings.parquet
#   mccr run jobs/demo.yaml
input: out/made-up-ratings.parquet
output: out/synthetic
top_n: 20
train:
  max_steps: 45
