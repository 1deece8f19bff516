"""What was stored in format 1, read as today's. Nothing outside this package knows how that format differed."""
