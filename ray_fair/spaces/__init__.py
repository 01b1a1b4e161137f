"""Turn a space's YAML and overrides into a validated plan of stages and runs."""
