"""Measuring the repaired model, and recording what it guarantees."""
