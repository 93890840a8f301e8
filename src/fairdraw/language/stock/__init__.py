"""Networks that run through transformers: on a GPU, or where the CPU fast path does not reach."""
