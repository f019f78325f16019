"""One way into the engine: a loaded model, the builder, and the runner that takes jobs and gives events."""
