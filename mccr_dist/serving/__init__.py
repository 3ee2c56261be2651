"""What `Recommender` scores with."""
