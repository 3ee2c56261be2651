"""Measuring settings and models, without publishing."""
