"""One harness for timing, and `imkern bench`: a served model in `serving`, and layers here."""
