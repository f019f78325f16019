"""Between text and tokens: the tokenizer, its special tokens, and answers as they stream."""
