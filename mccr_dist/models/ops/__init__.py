"""Tensor operations with fast gradients."""
