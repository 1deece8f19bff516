from engines_study import one_thread  # noqa: F401
