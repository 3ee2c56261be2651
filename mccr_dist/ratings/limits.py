"""What the reader refuses. Each limit is well above what real files have."""

RECORD_BYTES = 4 << 20
NESTING = 32
COLUMNS = 4096
CRITERIA = 63  # with the overall rating, one bit each in an edge's mask
TITLE_ROWS = 50
SEARCH_BYTES = 32 << 20  # how far into a file of named fields a criterion that the job lists is looked for
CATALOGUE_FIELDS = 512  # of JSON, where each item may have attributes of its own
