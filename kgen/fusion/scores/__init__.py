"""FlexAttention's `score_mod` and `mask_mod`: traced as a fused function is, and printed as helpers for the kernels."""
