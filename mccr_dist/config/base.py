"""What every section of the job file has in common."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Immutable settings. A field's docstring is its entry in the settings reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
