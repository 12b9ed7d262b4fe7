"""From a folder to an answer, with neither torch nor transformers."""
