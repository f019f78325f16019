"""The PyTorch back end: any decoder of transformers, and a tuned path for the Llama family on GPUs."""
