"""The tuning half, whose tasks and failures may be read freely."""
