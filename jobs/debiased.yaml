# Lists that lean less toward popular items: the CPR loss, selected on validation rows in which every item is about
# equally likely. Its figures are not comparable with those of a random split.
input: data/ratings.parquet
output: out/debiased
preset: debiased
