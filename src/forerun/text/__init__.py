"""Between text and tokens: the tokenizer, the chat template, and answers as they stream."""
