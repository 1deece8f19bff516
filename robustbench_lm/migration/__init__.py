"""What was stored in format 1, read as today's."""
