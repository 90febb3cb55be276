"""Tables, plots and the page, derived from a result folder."""
