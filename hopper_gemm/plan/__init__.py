"""From a problem to a config to a schedule, with the standard library alone."""
