"""Texts in, answers out. Every command that only runs a model comes through here."""
