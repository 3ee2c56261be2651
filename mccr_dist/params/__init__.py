"""The parameter checkpoint service and its format on storage."""
