"""MCCR (Guo et al., ACM TOIS 2025). Equation numbers are the paper's; see docs/papers.md."""
