"""A study, from its config to its run folder. `run` calls the other steps in order: plan, train, measure, publish."""
