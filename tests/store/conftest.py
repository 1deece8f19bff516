from engines_study import one_thread, reference, study, without_reports  # noqa: F401
