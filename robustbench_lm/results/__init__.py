"""What a run leaves behind: its tables, its folder, and whether two runs can be compared. No torch."""
