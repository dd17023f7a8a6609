"""The classifier's plans: its kernels, and how its gradients fit into a workspace."""
