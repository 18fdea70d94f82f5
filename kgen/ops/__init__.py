"""One module or folder per operator: its public function, autograd, variants, reference and workloads."""
