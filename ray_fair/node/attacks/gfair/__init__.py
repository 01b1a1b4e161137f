"""G-FairAttack (Zhang et al. 2024)."""
