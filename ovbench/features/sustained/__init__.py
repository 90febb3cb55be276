"""Whether a case holds its speed."""
