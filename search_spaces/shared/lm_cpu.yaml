# A small language model, of which only the top layer is tuned: minutes on a laptop.
encoder.lm: sentence-transformers/all-MiniLM-L6-v2
encoder.precision: float32
encoder.max_length: 64
encoder.tuning: lora
encoder.train_layers: 1
encoder.lr: 0.001
encoder.epochs: 2
encoder.batch_size: 64
encoder.micro_batch_tokens: 1024
encoder.anpo_epochs: 1
encoder.anpo_evals: 4
decoder.epochs: 200
