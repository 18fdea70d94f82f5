"""FlexAttention: attention with the user's own score and mask functions."""
