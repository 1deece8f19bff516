"""Reports for people, built from a run folder alone."""
