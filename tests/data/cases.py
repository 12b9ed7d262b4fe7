OPTIONS = "text_column", "label_column", "header", "task", "label_map", "encoding", "skip_bad_rows"
"""Those of a command that takes them all."""
