"""From logits to AUROC tables, confidence intervals and verdicts."""
