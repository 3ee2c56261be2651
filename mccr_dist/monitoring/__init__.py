"""What a run tells the outside: progress on the terminal, and Prometheus metrics."""
