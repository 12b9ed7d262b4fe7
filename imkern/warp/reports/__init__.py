"""A repair's report: as JSON values, for a terminal, as a plot and as a page."""
