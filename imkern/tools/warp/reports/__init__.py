"""A repair's report: as JSON values, as a document and as a plot."""
