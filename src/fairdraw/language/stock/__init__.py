"""Networks that run through transformers: where the fast paths do not reach."""
