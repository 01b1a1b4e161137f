"""Node classification: victim models, attacks and defenses."""
