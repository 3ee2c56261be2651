"""What `Recommender` and `mccr serve` answer with."""
