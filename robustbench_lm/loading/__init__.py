"""A model that was trained elsewhere: its options, its test examples, fitting the two, and its identity."""
