# Generated texts and an untrained two-layer encoder: nothing is downloaded.
dataset: synthetic_text
encoder.lm: tiny
encoder.lr: 0.003
encoder.epochs: 2
encoder.batch_size: 64
encoder.micro_batch_tokens: 1024
encoder.anpo_lr: 0.001
encoder.anpo_epochs: 1
encoder.anpo_evals: 4
decoder.epochs: 50
