from engines_study import finished, one_thread, reference, study, without_reports  # noqa: F401
