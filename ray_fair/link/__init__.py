"""Link prediction on text graphs: encoders and decoders."""
