"""Outcomes: how stored lists did on the likes that came after they were made."""
