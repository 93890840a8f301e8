"""The Llama family on a CPU: weights at their stored width, float32 arithmetic, and no torch.

Every sum runs in an order that depends on its own token alone. So a token's logits are the same
to the last bit whatever else is in the pass, and however many threads share it.
"""
