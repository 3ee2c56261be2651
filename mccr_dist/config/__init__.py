"""The job file, as typed models that reject unknown keys."""
