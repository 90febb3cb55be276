"""Talk to a model, and see its speed after each answer."""
