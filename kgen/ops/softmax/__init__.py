"""softmax, log_softmax and logsumexp, with their backward passes."""
