"""The full-batch trainer, with its optimizer, epoch selection and checkpoints."""
