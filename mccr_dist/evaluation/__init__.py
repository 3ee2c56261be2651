"""Accuracy and bias measures, the quality checks and the report."""
