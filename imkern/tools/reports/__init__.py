"""One kind of report document, and its renderers."""
