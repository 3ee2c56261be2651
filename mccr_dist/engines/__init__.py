"""Engines, which schedule plain functions: in this process, or on Ray."""
