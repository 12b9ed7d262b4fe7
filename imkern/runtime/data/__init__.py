"""The one reader of users' rows. It streams, and imports nothing heavy until a format needs it."""
