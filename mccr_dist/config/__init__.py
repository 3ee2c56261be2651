"""The job file, as typed models that reject unknown keys."""

from mccr_dist.config.job import Job
from mccr_dist.config.loading import build_job, load_job, parse_overrides

__all__ = ["Job", "build_job", "load_job", "parse_overrides"]
