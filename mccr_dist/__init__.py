"""Distributed trainer and nightly Top-N job for multi-criteria ratings."""
