"""The work of the commands that change, judge or measure a model."""
