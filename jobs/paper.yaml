# MCCR with the equations and settings of its paper, for reproducing it. The default preset is the one to serve from.
input: data/ratings.parquet
output: out/paper
preset: paper
top_n: 50
checks:
  min_popularity_ratio: null # publish the lists however they compare with popularity
