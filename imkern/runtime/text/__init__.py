"""Spelling, edits and synonyms, on strings. Nothing here imports torch."""
