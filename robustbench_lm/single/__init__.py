"""`run-bench eval`: measure one model that the user brings."""
