"""User-defined models, attacks, defenses and decoders: loading, isolation and input tracking."""
