"""`kgen.patch`: puts kgen's kernels into one transformers model, by rewriting the methods of its modules."""
