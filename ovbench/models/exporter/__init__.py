"""What runs in the process that imports torch, transformers, optimum-intel and NNCF."""
