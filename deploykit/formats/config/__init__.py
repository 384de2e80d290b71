"""What users configure: options, targets, projects and the source of a model."""
